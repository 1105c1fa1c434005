import os
import shutil
import ssl
import subprocess

import httpx
import pytest

from tests.docs.hooks import after, before, instead
from tests.store import server
from tests.support import eventually

NGINX = shutil.which("nginx", path=f"{os.environ['PATH']}:/usr/sbin")
AROUND = """
daemon off; master_process off; pid nginx.pid; events {}
http {
    access_log off; client_body_temp_path a; proxy_temp_path b; fastcgi_temp_path c;
    uwsgi_temp_path d; scgi_temp_path e;
    %s
}
"""


def prepare(reader):
    if not (NGINX and server.programs()):
        pytest.skip("needs nginx and PostgreSQL: apt install nginx-light postgresql")
    database = reader.database = reader.stack.enter_context(server.Server(fsync="off"))
    reader.swap("db.example.com/ops", f"127.0.0.1:{database.port}/postgres")
    reader.swap("gateway@db.example.com/ops", f"gateway@127.0.0.1:{database.port}/postgres")
    os.environ["PGPASSWORD"] = server.PASSWORD
    os.environ["PATH"] += f"{os.pathsep}{server.programs()}"
    reader.swap_port("8720")
    reader.proxy = f"127.0.0.1:{server.free_port()}"
    reader.swap("https://gateway.example.com", f"https://{reader.proxy}")
    reader.swap("listen 443", f"listen {reader.proxy}")
    reader.swap("/etc/ssl/", f"{reader.root}/")


@after("tokens create")
def keep_the_token(reader):
    reader.token = reader.output.strip()


@instead("upstream gateways")
def sign_in_through_the_proxy(reader):
    certificate = ["req", "-x509", "-newkey", "ed25519", "-nodes", "-subj", "/CN=test"]
    certificate += ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", "tls.key"]
    options = {"cwd": reader.root, "check": True, "capture_output": True}
    subprocess.run(["openssl", *certificate, "-out", "gateway.pem"], **options)
    text = reader.swapped(reader.example.text).replace("gateway.key", "tls.key")
    (reader.root / "nginx.conf").write_text(AROUND % text)
    command = [NGINX, "-p", reader.root, "-e", "stderr", "-c", "nginx.conf"]
    reader.stack.callback(reader.stack.enter_context(subprocess.Popen(command)).terminate)
    trusting = ssl.create_default_context(cafile=reader.root / "gateway.pem")
    with httpx.Client(base_url=f"https://{reader.proxy}", verify=trusting, timeout=90) as client:

        def is_ready():
            try:
                return client.get("/readyz").is_success
            except httpx.ConnectError:
                return False

        eventually(is_ready)
        bearer = {"authorization": f"Bearer {reader.token}"}
        assert client.get("/v1/requests", headers=bearer).json()["requests"] == []
        origin = {"origin": f"https://{reader.proxy}"}
        signed_in = client.post("/inbox/sign-in", data={"token": reader.token}, headers=origin)
        assert "Secure" in signed_in.headers["set-cookie"]
        assert "ana" in client.get("/", follow_redirects=True).text


@before("pg_restore")
def stop_the_gateway(reader):
    reader.end_jobs()
    with server.connect(reader.database.url) as connection:
        sql = "SELECT 1 FROM pg_stat_activity WHERE application_name = 'tool-gateway'"
        eventually(lambda: not connection.execute(sql).fetchall())
