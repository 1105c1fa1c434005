"""No tool may write where the running host looks for modules."""

import sys
import types

import pytest

from gateway import PolicyError, SandboxError


def nothing() -> None:
    pass


@pytest.mark.slow
@pytest.mark.parametrize("entry", ["", "src", "link", "not-yet"])
def test_a_folder_on_the_hosts_path_cannot_be_written(guard, tmp_path, monkeypatch, entry):
    project = tmp_path / "project"
    (project / "src").mkdir(parents=True)
    (tmp_path / "link").symlink_to(project / "src")
    monkeypatch.chdir(tmp_path if entry == "link" else project)
    monkeypatch.setattr(sys, "path", [entry, *sys.path])
    with pytest.raises(SandboxError, match="imports modules"):
        guard(nothing, write=[str(project)])


def test_nor_can_the_folder_of_a_loaded_package(guard, tmp_path, monkeypatch):
    package = types.ModuleType("shop")
    package.__path__ = [str(tmp_path)]
    monkeypatch.setitem(sys.modules, "shop", package)
    with pytest.raises(SandboxError, match="imports modules"):
        guard(nothing, write=[str(tmp_path)])


def test_a_data_folder_beside_the_script_can(confined, tmp_path, monkeypatch):
    (tmp_path / "data").mkdir()
    monkeypatch.syspath_prepend(tmp_path)
    session = confined(nothing, read=[str(tmp_path)], write=[str(tmp_path / "data")])
    assert session.call("nothing", {}).ok


@pytest.mark.parametrize("name", ["GATEWAY_KEY", "GATEWAY_APPROVER_TOKEN", "GATEWAY_MCP_TOKEN"])
def test_the_gateways_own_variables_are_never_granted(guard, name):
    with pytest.raises(PolicyError, match=name):
        guard(nothing, env=[name])
