import os
import re
import shutil
import subprocess

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.base.errors import ToolError
from gateway.builtin import preview, tools

read_file, write_file, edit_file, list_files, search_files = tools("files")


def test_an_unknown_kind_names_the_near_one():
    with pytest.raises(ValueError, match="`files`"):
        tools("file")


def test_following_the_notes_reads_all_of_a_file(work):
    text = "".join(f"line {n} é\n" for n in range(9000)) + "x" * 120_000 + "\nlast"
    (work / "big").write_text(text)
    seen, position = "", {}
    for _ in range(20):
        piece = read_file("big", **position)
        assert len(piece) < 51_000
        note = re.search(r"(\n\[Cut in a long line|\[Cut)\. Go on with (.*)\]$", piece)
        seen += piece[: note.start()] if note else piece
        if not note:
            break
        position = {name: int(value) for name, value in re.findall(r"(\w+)=(\d+)", note[2])}
    assert seen == text


def test_a_windows_file_keeps_its_style_and_mode(work):
    file = work / "a.bat"
    file.write_bytes(b"\xef\xbb\xbfone\r\ntwo\r\nthree")
    file.chmod(0o775)
    assert read_file("a.bat") == "one\ntwo\nthree"
    assert search_files("^(one|two)$", "a.bat") == "a.bat:1:one\na.bat:2:two"
    edit_file("a.bat", "one\ntwo", "1\n2")
    assert file.read_bytes() == b"\xef\xbb\xbf1\r\n2\r\nthree"
    write_file("a.bat", "new\n")
    assert file.read_bytes() == b"\xef\xbb\xbfnew\r\n"
    assert file.stat().st_mode & 0o777 == 0o775


def test_an_edit_changes_no_other_byte(work):
    around = st.text("ab\r\n\x0c\u2028é", max_size=8)

    @given(around, around)
    def check(before, after):
        (work / "a").write_bytes(f"{before}X\r\nY{after}".encode())
        edit_file("a", "X\nY", "\\1")
        assert (work / "a").read_bytes() == f"{before}\\1{after}".encode()

    check()


def test_an_unclear_edit_changes_nothing(work):
    (work / "a").write_text("aaa b b")
    for old, message in (("aa", "more than once"), ("b", "more than once"), ("c", "not in")):
        with pytest.raises(ToolError, match=message):
            edit_file("a", old, "x")
    assert "2 occurrences" in edit_file("a", "b", "x", replace_all=True)
    assert (work / "a").read_text() == "aaa x x"


def test_writing_makes_folders_and_keeps_links(work):
    write_file("a/b/c.txt", "1")
    (work / "link").symlink_to("a/b/c.txt")
    write_file("link", "2")
    assert (work / "link").is_symlink() and (work / "a/b/c.txt").read_text() == "2"


def test_a_failed_write_leaves_nothing_behind(work, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    before = sorted(work.rglob("*"))
    monkeypatch.setattr(os, "fsync", full)
    for path in ("notes.txt", "a/b/c.txt"):
        with pytest.raises(ToolError, match="No space"):
            write_file(path, "new")
    assert sorted(work.rglob("*")) == before and (work / "notes.txt").read_text() == "hello\n"


def test_a_read_only_file_is_not_replaced(work):
    (work / "notes.txt").chmod(0o444)
    with pytest.raises(ToolError, match="read-only"):
        write_file("notes.txt", "new")


@pytest.mark.parametrize(
    ("path", "message"), [("pipe", "not a regular"), ("src", "folder"), ("~/a", "full path")]
)
def test_only_regular_files_are_opened(work, path, message):
    os.mkfifo(work / "pipe")
    for call in (read_file, lambda p: write_file(p, ""), lambda p: edit_file(p, "a", "b")):
        with pytest.raises(ToolError, match=message):
            call(path)
    assert "notes.txt:1:hello" in search_files("hello")


@pytest.mark.parametrize("data", ["é".encode("latin-1"), "a".encode("utf-16"), b"a\0b"])
def test_other_encodings_are_named_not_garbled(work, data):
    (work / "a").write_bytes(data)
    with pytest.raises(ToolError, match="not UTF-8"):
        read_file("a")


def test_folders_give_away_no_secrets(work):
    (work / ".ssh").mkdir()
    (work / ".ssh/config").write_text("hello-canary")
    (work / "link").symlink_to(".env")
    (work / "out").symlink_to("..")
    assert search_files("hello|canary").splitlines() == [
        "notes.txt:1:hello",
        "src/app.py:1:print('hello')",
        "[Left out: secret files or folders: 2.]",
        "[Left out: links: 2.]",
    ]
    assert list_files().splitlines()[:-1] == ["link@", "notes.txt", "out@", "src/", "src/app.py"]
    for path in (".env", "link", ".ssh"):
        with pytest.raises(ToolError, match="secrets"):
            search_files("canary", path)


def test_listings_and_searches_say_what_they_cut(work):
    (work / "node_modules").mkdir()
    (work / "long\nname").write_text("x" * 9000 + "needle" + "x" * 9000 + "\n")
    assert "Cut after 1 " in list_files(max_results=1)
    assert "node_modules" in search_files("absent")
    assert list_files(name="*.py").startswith("src/app.py\n")
    line = search_files("NEEDLE", ignore_case=True).splitlines()[0]
    assert line.startswith("long\\nname:1:") and "needle" in line and len(line) < 500


def test_search_agrees_with_a_plain_loop(work):
    @given(st.text("ab é\n", max_size=20), st.sampled_from(["a", "^b", "a$", "^$", r"a\sb", "x*"]))
    def check(text, pattern):
        (work / "a").write_text(text)
        lines = enumerate(text.splitlines(), 1)
        expected = [f"a:{n}:{line}" for n, line in lines if re.search(pattern, line)]
        assert search_files(pattern, "a") == ("\n".join(expected) or "[No matches.]")

    check()


def test_no_pattern_backtracks(work):
    (work / "a").write_text("a" * 100_000 + "!")
    assert search_files("(a+)+$", "a") == "[No matches.]"
    with pytest.raises(ToolError, match="not valid"):
        search_files("print(")


def test_a_preview_shows_the_change_and_makes_none(work):
    edit = {"path": "notes.txt", "old_text": "hello", "new_text": "bye"}
    assert preview(edit_file, edit, [str(work)]).endswith("@@ -1,1 +1,1 @@\n-hello\n+bye\n")
    assert "+new" in preview(write_file, {"path": "a", "content": "new"}, [str(work)])
    assert preview(read_file, edit, [str(work)]) is preview(print, edit, [str(work)]) is None
    assert (work / "notes.txt").read_text() == "hello\n" and not (work / "a").exists()


@pytest.mark.parametrize("path", ["../outside.txt", "link", ".env", "pipe", "huge", "src"])
def test_a_preview_reads_only_what_it_should(work, path):
    os.mkfifo(work / "pipe")
    (work / "link").symlink_to("../outside.txt")
    (work / "huge").write_text("canary\n" * 200_000)
    shown = preview(write_file, {"path": path, "content": "x"}, [str(work)])
    assert shown.startswith("[No diff") and "canary" not in shown


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_a_preview_is_a_patch_that_gives_the_new_text(work):
    ends = st.text("ab\n", max_size=12)

    @given(ends, ends, ends, ends, st.sampled_from([0, 9, 600]))
    def check(old_start, old_end, new_start, new_end, length):
        middle = "".join(f"{n}\n" for n in range(length))
        old, new = old_start + middle + old_end, new_start + middle + new_end
        (work / "a").write_text(old)
        if old != new:
            diff = preview(write_file, {"path": "a", "content": new}, [str(work)])
            patch = diff.replace(str(work), "x").encode()
            subprocess.run(["git", "apply", "--whitespace=nowarn"], input=patch, check=True)
        assert (work / "a").read_text() == new

    check()


def test_a_written_file_and_its_new_folders_are_synced(tmp_path, monkeypatch):
    target, synced = tmp_path / "a" / "b" / "note.txt", set()

    def fsync(descriptor):
        if target.exists():
            synced.add(os.readlink(f"/proc/self/fd/{descriptor}"))

    monkeypatch.setattr(os, "fsync", fsync)
    write_file(str(target), "Hi")
    assert synced == {str(folder) for folder in target.parents[:3]}


@pytest.mark.parametrize("is_member, mode", [(True, 0o664), (False, 0o644)])
def test_a_groups_rights_do_not_pass_to_another(tmp_path, monkeypatch, is_member, mode):
    target, lstat, groups = tmp_path / "shared.txt", os.lstat, []
    target.write_text("old")
    target.chmod(0o664)

    def a_colleagues(path):
        status = lstat(path)
        return os.stat_result((*status[:4], 4321, 8765, *status[6:]))

    def fchown(descriptor, user, group):
        if user != -1 or not is_member:
            raise PermissionError
        groups.append(group)

    monkeypatch.setattr(os, "lstat", a_colleagues)
    monkeypatch.setattr(os, "fchown", fchown)
    write_file(str(target), "new")
    assert (groups, target.stat().st_mode & 0o777) == ([8765] * is_member, mode)
