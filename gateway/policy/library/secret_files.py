"""Recognizes, by name, the files that usually hold credentials."""

from __future__ import annotations

import fnmatch
import re

_NAMES = """
    .env .env.* .env-* .env_* *.env .envrc .flaskenv .dev.vars
    *.pem *.key *.p8 *.p12 *.pfx *.ppk *.jks *.keystore *.keytab *.kdbx *.ovpn
    id_rsa* id_dsa* id_ecdsa* id_ed25519* ssh_host_*_key
    .netrc _netrc .npmrc .pypirc .pgpass .my.cnf .htpasswd .git-credentials .s3cfg .boto
    .vault-token .vault_pass* .dockercfg .*_history kubeconfig *.kubeconfig
    *.tfstate *.tfstate.* *.tfvars *.tfvars.json .terraformrc credentials.tfrc.json
    credentials .credentials .secret .secrets *.secret *.secrets token.json
    client_secret*.json service[-_]account*.json serviceaccount*.json
"""
_DATA_STEMS = ("secret", "secrets", ".secrets", "*[-_.]secrets", "credentials", "*[-_.]credentials")
_DATA_ENDINGS = ("json", "yaml", "yml", "toml", "ini", "cfg", "conf", "txt", "csv", "xml")
_SECRET_NAME = re.compile(
    "|".join(
        fnmatch.translate(pattern)
        for pattern in (
            *_NAMES.split(),
            *(f"{stem}.{ending}" for stem in _DATA_STEMS for ending in _DATA_ENDINGS),
        )
    )
)
_SECRET_PLACE = re.compile(
    r"/\.(ssh|aws|azure|gnupg|kube|secrets|password-store|config/(gcloud|gh|rclone))(/|\Z)"
    r"|/\.docker/config\.json\Z|^/etc/g?shadow|^/proc/.*/(environ|mem)\Z|^/proc/.*/(fd|root|cwd)\b"
)
# Editors leave copies behind.
_COPY_ENDING = re.compile(r"(~|\.(bak|old|orig|backup|save|swp))\Z")
_PUBLIC_ENDINGS = (".example", ".sample", ".template", ".dist", ".pub")
# A folder called `secrets` is also a common name for a package of code.
_CODE_ENDINGS = (".py", ".pyi", ".js", ".ts", ".tsx", ".go", ".rs", ".java", ".rb", ".c", ".md")


def has_secret_name(path: str) -> bool:
    """Check an absolute path without resolving it. Case is ignored, as on some file systems."""
    path = path.casefold()
    if _SECRET_PLACE.search(path):
        return True
    name = _COPY_ENDING.sub("", path.rpartition("/")[2])
    if name.endswith(_PUBLIC_ENDINGS):
        return False
    if "/secrets/" in path and not name.endswith(_CODE_ENDINGS):
        return True
    return _SECRET_NAME.match(name) is not None
