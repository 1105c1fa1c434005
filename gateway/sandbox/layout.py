"""What a worker gets without a grant: the system, Python, the project's code and some variables."""

from __future__ import annotations

import ast
import contextlib
import functools
import importlib.util
import os
import re
import site
import sys
import sysconfig
import tempfile
import types
from collections.abc import Collection, Iterable, Iterator, Sequence
from pathlib import Path

from gateway.base.errors import SandboxError
from gateway.sandbox.config import Access, Imports, ancestors, is_within
from gateway.sandbox.permissions import SandboxPermissions
from gateway.sandbox.variables import is_library_file, modules_named

# Only parts of a prefix are readable, since /usr/src holds projects and /usr/local/etc settings.
_PREFIX_PARTS = (
    "bin sbin lib lib32 lib64 libexec share include ssl/cert.pem ssl/cacert.pem ssl/certs "
    "ssl/openssl.cnf pyvenv.cfg Python"
)
_SYSTEM = """
    /dev/zero /dev/random /dev/urandom /nix/store /System /Library/Frameworks
    /Library/Developer/CommandLineTools /opt/homebrew/Cellar /opt/homebrew/lib /var/db/timezone
    /proc/cpuinfo /proc/meminfo /proc/stat /proc/loadavg /proc/uptime /proc/version
    /proc/filesystems /proc/sys/vm /proc/sys/crypto /proc/sys/kernel/random
    /sys/devices/system/cpu /sys/devices/system/node /sys/kernel/mm/transparent_hugepage
    /sys/fs/cgroup
"""
_ETC = """
    ld.so.cache ld.so.conf ld.so.conf.d ld.so.preload passwd group nsswitch.conf hosts host.conf
    resolv.conf gai.conf services protocols localtime timezone locale.alias os-release
    debian_version lsb-release mime.types magic fonts terminfo gitconfig gitattributes
    ssl/certs ssl/cert.pem ssl/openssl.cnf pki/tls/certs pki/tls/cert.pem pki/tls/openssl.cnf
    pki/ca-trust ca-certificates crypto-policies gnutls perl python3
    httpd/mime.types httpd/conf/mime.types apache2/mime.types
"""
_CODE_FILE = re.compile(r".+\.(py|so(\.\d+)*|dylib)")
_MAX_CODE_FILES = 20_000
_MAX_MATH_THREADS = 8
GATEWAY_FOLDER = str(Path(__file__).resolve().parents[1])
_WORKERS_NEED = ("cloudpickle", "pydantic_core", "typing_extensions", "nono_py")


def _existing(paths: Iterable[str]) -> set[str]:
    return {os.path.realpath(path) for path in paths if os.path.exists(path)}


@functools.cache
def _installed_folders() -> frozenset[str]:
    paths = sysconfig.get_paths()
    folders = [paths[name] for name in ("stdlib", "platstdlib", "purelib", "platlib")]
    folders += [*site.getsitepackages(), site.getusersitepackages(), GATEWAY_FOLDER]
    folders += [entry for entry in sys.path if entry.endswith(("site-packages", "dist-packages"))]
    # Add folders of `pip install --target`. If one holds the project, only its code is readable.
    project = [os.getcwd(), os.path.abspath(sys.argv[0] if sys.argv else ".")]
    folders += [
        folder
        for folder in dependency_folders()
        if not any(is_within(path, {folder}) for path in project)
    ]
    return frozenset(folders)


@functools.cache
def dependency_folders() -> tuple[str, ...]:
    """Return the folders of the packages that a supervisor imports."""
    origins = (spec.origin for name in _WORKERS_NEED if (spec := importlib.util.find_spec(name)))
    packages = (Path(origin) for origin in origins if origin and origin.endswith("__init__.py"))
    return tuple(dict.fromkeys(str(package.parents[1]) for package in packages))


@functools.cache
def python_paths() -> tuple[str, ...]:
    """Return the paths of the code that a supervisor runs.

    A supervisor is not confined, so a tool that could change this code could leave its sandbox.
    """
    links = (os.path.split(step) for step in ancestors(sys.executable) if os.path.islink(step))
    swappable = [os.path.join(os.path.realpath(folder), name) for folder, name in links]
    places = (sys.executable, *_installed_folders(), *dependency_folders())
    return (*swappable, *sorted(_existing(places)))


@functools.cache
def library_roots() -> tuple[str, ...]:
    folders = {*_installed_folders(), *_existing(_installed_folders())}
    return tuple(os.path.join(folder, "") for folder in sorted(folders))


@functools.cache
def _system_paths() -> frozenset[str]:
    prefixes = ("/", "/usr", "/usr/local", sys.prefix, sys.base_prefix, sys.base_exec_prefix)
    home = os.path.expanduser("~")
    paths = _existing(
        [
            *(
                os.path.join(prefix, part)
                for prefix in prefixes
                for part in _PREFIX_PARTS.split()
                # A Python installed in ~/.local has the user's own data in `share`.
                if not (part == "share" and prefix in (home, os.path.join(home, ".local")))
            ),
            *_SYSTEM.split(),
            *(f"/etc/{name}" for name in _ETC.split()),
            *map(str, Path("/etc").glob("python3.*")),
            *map(str, Path("/etc").glob("java-*")),
            *_installed_folders(),
            sys.executable,
        ]
    )
    return frozenset(path for path in paths if not is_within(os.path.dirname(path), paths))


def users_modules() -> dict[str, types.ModuleType]:
    """Return the loaded modules that do not belong to an installed library."""
    found = {}
    for name, module in list(sys.modules.items()):
        if issubclass(type(module), types.ModuleType) and name not in ("__main__", "__mp_main__"):
            file, folders = _location(module)
            places = [file] if file else folders or []
            if any(not is_library_file(place, library_roots()) for place in places):
                found[name] = module
    return found


def _location(module: types.ModuleType) -> tuple[str | None, tuple[str, ...] | None]:
    namespace = object.__getattribute__(module, "__dict__")  # does not load a lazy module
    file, folders = namespace.get("__file__"), None
    with contextlib.suppress(Exception):
        folders = tuple(map(os.path.abspath, namespace["__path__"]))
    return os.path.abspath(file) if isinstance(file, str) else None, folders


class Layout:
    """Works out which paths a worker may use, from the host's current modules and files."""

    def __init__(
        self,
        hidden: Sequence[str],
        read_only: Sequence[str],
        working_folder: str,
        late_imports: Iterable[str] = (),
        *,
        project_code: bool = True,
    ) -> None:
        self._hidden = hidden
        self._read_only = read_only
        path = tuple(os.path.join(working_folder, entry) for entry in map(str, sys.path))
        path = tuple(dict.fromkeys(map(os.path.normpath, path)))
        project = [entry for entry in path if not is_library_file(f"{entry}/", library_roots())]
        modules = {name: _location(module) for name, module in users_modules().items()}
        for name in list(modules):
            while (name := name.rpartition(".")[0]) and name not in sys.modules:
                modules.setdefault(name, (None, ()))
        self.imports = Imports(path, tuple(project), modules, library_roots())
        packages = (folder for _, folders in modules.values() for folder in folders or ())
        self.searched = sorted(set(map(os.path.realpath, (*map(str, sys.path), *packages))))

        code = _ProjectCode()
        for file, folders in modules.values():
            code.add_file(file)
            for folder in folders or ():
                code.add_package(folder)
        for folder in _imported_folders(late_imports, project):
            code.add_package(folder)
        for entry in (*project, *os.environ.get("LD_LIBRARY_PATH", "").split(os.pathsep)):
            code.add_path_entry(entry)
        if not project_code:
            code = _ProjectCode()
        secret = [*hidden, *_existing(f"{folder}/.env" for folder in (*project, working_folder))]
        # Each rule costs time for every worker, so drop the rules that another one covers.
        system = _system_paths()
        files = {file for file in code.files if not is_within(file, system)}
        self._implicit = frozenset(_without(system | files, secret))
        self._listed = frozenset(path for path in code.packages if not is_within(path, system))

    def access(self, permissions: SandboxPermissions) -> Access:
        """Return what every worker may use. A template is checked as its whole root folder."""
        roots = [template.root for template in permissions.templates]
        writable = (*permissions.write, *(t.root for t in permissions.templates if t.writable))
        for paths, protected, verb in (
            ((*permissions.read, *roots), self._hidden, "read"),
            (writable, (*self._hidden, *self._read_only), "write"),
        ):
            for path in paths:
                if not os.path.exists(path):
                    raise SandboxError(
                        f"The {verb} grant {path} does not exist. Create it, or grant its folder."
                    )
                covered = [file for file in protected if is_within(file, {path})]
                if covered and covered[0] in python_paths():
                    raise SandboxError(
                        f"The write grant {path} covers {covered[0]}, a part of the Python that "
                        "runs the gateway, so a tool could plant code there and leave its sandbox. "
                        "Grant a narrower folder, or run the gateway from a virtual environment "
                        "outside this one."
                    )
                if covered:
                    raise SandboxError(
                        f"The {verb} grant {path} covers {covered[0]}, which no tool may {verb}. "
                        "Grant a narrower folder, or move that file."
                    )
        for root in roots:
            if is_within(root, self._implicit | self._listed):
                raise SandboxError(
                    f"{root} is inside a Python package or a system folder, which every tool may "
                    "list, so one session could see another's files. Move it."
                )
        for path in writable:
            if searched := next((one for one in self.searched if is_within(one, {path})), None):
                raise SandboxError(
                    f"The write grant {path} covers {searched}, from which this program imports "
                    "modules, so a tool could plant one there and leave its sandbox. Grant a "
                    "folder for data alone, such as ./data, or start the program from a script "
                    "outside the grant, with no part of the grant in PYTHONPATH."
                )
        write = frozenset({*permissions.write, os.devnull})
        return Access(self._implicit.union(permissions.read), write, self._listed)


class _ProjectCode:
    """Collects the project's code file by file, since Landlock can't exclude a folder's `.env`."""

    def __init__(self) -> None:
        self.files: set[str] = set()
        self.packages: set[str] = set()
        self._walked: set[str] = set()

    def add_file(self, path: str | None) -> None:
        # Check the link's target, so that a link named x.py can't expose another kind of file.
        if path and _CODE_FILE.fullmatch(real := os.path.realpath(path)) and os.path.isfile(real):
            self.files.add(real)

    def add_path_entry(self, entry: str) -> None:
        if entry.endswith((".zip", ".egg", ".whl", ".pyz")) and os.path.isfile(entry):
            self.files.add(os.path.realpath(entry))
        elif entry:
            self._add_folder(os.path.realpath(entry))

    def add_package(self, folder: str) -> None:
        folder = os.path.realpath(folder)
        if _is_package(folder):
            self.packages.add(folder)
        self._add_folder(folder)

    def _add_folder(self, folder: str) -> None:
        if folder in self._walked or len(self.files) > _MAX_CODE_FILES:
            return
        self._walked.add(folder)
        with contextlib.suppress(OSError), os.scandir(folder) as entries:
            for entry in entries:
                if _CODE_FILE.fullmatch(entry.name):
                    if entry.is_file(follow_symlinks=False):
                        self.files.add(entry.path)
                    else:
                        self.add_file(entry.path)
                elif entry.is_dir(follow_symlinks=False) and _is_package(entry.path):
                    self.add_package(entry.path)


def _imported_folders(names: Iterable[str], entries: Sequence[str]) -> set[str]:
    """Return the folders below `entries` of `sys.path` that importing these modules would use.

    A tool may import a module only when it is called. A folder with no `__init__.py` is importable
    too, and only such an import shows that the folder holds code.
    """
    folders: set[str] = set()
    seen: set[str] = set()
    pending = list(names)
    for name in pending:
        if name in seen or not name:
            continue
        seen.add(name)
        parent = name.rpartition(".")[0]
        pending.append(parent)
        for entry in entries:
            stem = os.path.join(entry, *name.split("."))
            if os.path.isdir(stem):
                folders.add(stem)
                pending += _imports_of(os.path.join(stem, "__init__.py"), name)
            pending += _imports_of(f"{stem}.py", parent)
    return folders


def _imports_of(file: str, package: str) -> Iterator[str]:
    if os.path.isfile(file):
        # Skip a faulty module. The tool gets the error if it ever imports the module.
        with contextlib.suppress(OSError, SyntaxError, ValueError, RecursionError):
            for node in ast.walk(ast.parse(Path(file).read_bytes(), file)):
                if isinstance(node, ast.Import):
                    yield from (alias.name for alias in node.names)
                elif isinstance(node, ast.ImportFrom):
                    members = [alias.name for alias in node.names]
                    yield from modules_named(node.module or "", members, node.level, package)


def _is_package(folder: str) -> bool:
    return os.path.isfile(os.path.join(folder, "__init__.py"))


def is_hidden(path: str, hidden: Iterable[str]) -> bool:
    # SQLite keeps parts of a database beside it, in files such as NAME-wal.
    return any(is_within(path, {file}) or path.startswith(f"{file}-") for file in hidden)


def _without(paths: Iterable[str], hidden: Collection[str]) -> Iterator[str]:
    """Yield the paths, but replace a folder that holds a hidden file with its other entries."""
    holders = {step for file in hidden for step in ancestors(os.path.dirname(file))}
    beside = tuple(hidden)
    pending = list(paths)
    for path in pending:
        if path.startswith(beside) and is_hidden(path, hidden):
            continue
        if path not in holders:
            yield path
            continue
        with contextlib.suppress(OSError), os.scandir(path) as entries:
            pending += [entry.path for entry in entries if not entry.is_symlink()]


def environment(permissions: SandboxPermissions, access: Access) -> dict[str, str]:
    home = os.path.expanduser("~")
    search = os.environ.get("PATH", os.defpath).split(os.pathsep)
    if permissions.confine:
        search = [path for path in search if access.allows("read", os.path.realpath(path))]
    # HOME stays real. If it were a scratch folder, writes to ~ would be lost without an error.
    env = {"PATH": os.pathsep.join(search) or os.defpath, "HOME": home, "LANG": "C.UTF-8"}
    env |= {name: os.environ[name] for name in ("TZ", "LD_LIBRARY_PATH") if name in os.environ}
    if permissions.confine:
        # These make the C library send DNS queries over TCP, which the supervisor answers.
        env |= {"RES_OPTIONS": "use-vc ndots:0", "LOCALDOMAIN": "."}
        if not access.allows("read", os.path.realpath(f"{home}/.gitconfig")):
            env["GIT_CONFIG_GLOBAL"] = os.devnull  # git fails on a file that it can't read
    if (os.cpu_count() or 1) > _MAX_MATH_THREADS:
        # numpy reserves buffers for each core, which would use up the memory limit.
        env["OPENBLAS_NUM_THREADS"] = str(_MAX_MATH_THREADS)
    return env | dict(permissions.env)


def scratch_parent(granted: Collection[str]) -> str:
    """Choose where to make scratch folders. Prefer a place that no tool has been granted."""
    usual = os.path.realpath(tempfile.gettempdir())
    for folder in (usual, *map(os.path.realpath, ("/tmp", "/var/tmp", "/dev/shm"))):
        if not is_within(folder, granted) and os.access(folder, os.W_OK | os.X_OK):
            return folder
    return usual
