import shutil

import pytest


def prepare(reader):
    if not shutil.which("curl"):
        pytest.skip("needs curl")
    port = reader.swap_port(8720)
    reader.swap("serve policies/shop.yaml", f"serve policies/shop.yaml --port {port}")
