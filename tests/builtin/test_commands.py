"""These commands are only judged, never run."""

import shutil
import subprocess

import pytest

ALLOWED = ["ls", "wc", "cat", "echo", "find", "sort", "uniq", "git status", "git log", "CI="]
ALLOWED += ["env", "xargs", "sh", "bash", "timeout", "[", "read", "printf"]
UNWANTED = ["touch", "git commit", "rm -rf"]

FINE = [
    "ls data | wc -l",
    'ls "a|b"',
    "ls 'a; touch x' a\\&b",
    "ls # touch x",
    "ls -l \\\n  src\nwc x\n",
    "(ls; ls) && { ls || ls; }",
    'echo $(ls) `ls` <(ls) "$HOME" ${x:-a} ~ *.py',
    "ls >/dev/null 2>&1; wc < f",
    "/usr/bin/ls",
    "git -C repo --no-pager status -s",
    "git log --grep commit",
    "env LC_ALL=C CI=1 timeout -s KILL 5 ls",
    "ls | xargs -n1 wc -l",
    "sh -c 'ls | wc'",
    "find . -name '*.py' -exec wc {} +",
    'for f in *.py; do wc "$f"; done',
    'ls | while read -r line; do echo "$line"; done',
    "if [ -f x ]; then cat x; else ls; fi",
    "cat <<'EOF' | wc\n$(touch x)\nEOF",
    "echo \"$(cat <<'EOF'\nit's `fine`\nEOF\n)\"",
    "ls données 文件 {😀}",
    "sort f | uniq -c",
    '[ "$a" = "$b" ] &&\\\n ls',
]
UNWANTED_SOMEWHERE = [
    "ls && touch marker",
    "ls; touch x",
    "ls\ntouch x",
    "ls & touch x",
    "ls | (touch x)",
    'ls "$(touch x)"',
    "ls `touch x`",
    "cat <(touch x)",
    "x=$(touch x)",
    "cat <<< $(touch x)",
    "cat <<EOF && touch x\nhi\nEOF",
    "t'ou'\"ch\" x",
    "\\touch x",
    "/usr/bin/touch x",
    "env -i A=1 touch x",
    "sudo -u me nice -n 5 touch x",
    "time touch x",
    "ls | xargs touch",
    "ls | xargs git",
    "bash -ec 'ls; sh -c \"touch x\"'",
    "eval touch x",
    "find . -exec touch {} \\;",
    "git -C repo commit -m x",
    "git > /dev/null commit",
    "git 'commit'",
    "git ci",
    "rm -f -r x",
    "rm x -fr",
    "rm $flags x",
    "python3 -c 'import os'",
    "awk 'BEGIN { system(\"x\") }'",
    "sed '1e x' f",
    "watch ls",
]
UNKNOWABLE = [
    "ls 'open",
    "ls &&",
    "$cmd",
    "$(echo ls)",
    "l?",
    "{touch,x}",
    "$'\\x74ouch' x",
    "git $sub",
    "git -c alias.x=commit x",
    "git rebase --exe ls",
    "PATH=. ls",
    "LD_PRELOAD=x.so ls",
    "env GIT_PAGER=x git log",
    "for PATH in .; do ls; done",
    "read PATH",
    "printf -v PATH .",
    "printf -- %n PATH",
    "[ -v 'a[$(x)]' ]",
    "[ $x ]",
    '[ "$a" "$b" ]',
    "ls ) " + "#" * 32_000,
    "env -S 'touch x'",
    'sh -c "$x"',
    "echo ls | sh",
    "sh -c 'ls &>/dev/null touch x'",
    "ls | xargs sh -c",
    "ls | xargs -I{} sh -c 'echo {}'",
    "find * -type f",
    "sort --compress-prog=x f",
    "ls() { :; }; ls",
    "alias ls=x",
    "echo $((x))",
    "echo ${x@P}",
    "cat <<EOF\n$(ls)\nEOF",
    "cat < /dev/tcp/example.invalid/80",
    "ls > $f",
    "ls\rtouch x",
    "ls " + "$(ls " * 100 + ")" * 100,
    "ls;" * 1000,
    "ls " + "x" * 100_000,
    "cat " + "<<A " * 500,
    "env " * 100 + "ls",
]


def short(text):
    return text[:40]


@pytest.mark.parametrize("command", FINE, ids=short)
def test_passes_both_kinds_of_list(rules, command):
    assert rules.only_runs(command, ALLOWED)
    assert not rules.may_run(command, UNWANTED)


@pytest.mark.parametrize("command", UNWANTED_SOMEWHERE + UNKNOWABLE, ids=short)
def test_passes_neither_kind_of_list(rules, command):
    assert not rules.only_runs(command, ALLOWED)
    assert rules.may_run(command, UNWANTED)


@pytest.mark.parametrize(
    "command",
    [
        "ls > f",
        "ls >> f",
        "> f",
        "sort -ro f g",
        "uniq a b",
        "find . -fprint f",
        "git log --output=f",
    ],
)
def test_writing_a_file_is_a_part(rules, command):
    assert not rules.only_runs(command, ALLOWED)
    assert rules.only_runs(command, [*ALLOWED, ">"])
    assert rules.may_run(command, ">")


@pytest.mark.parametrize("command", ["./ls", "lsof", "sudo ls", "A=1 ls", "find . -delete", "git"])
def test_near_misses_are_not_allowed(rules, command):
    assert not rules.only_runs(command, ALLOWED)


@pytest.mark.parametrize(
    "command",
    ["rm -f x", "python -m pytest", "sed -i 's/a/b/g' f", "awk '{print $1}' f", "A=1 make"],
)
def test_a_deny_list_leaves_other_commands_alone(rules, command):
    assert not rules.may_run(command, UNWANTED)


def test_a_listed_script_is_allowed(rules):
    assert rules.only_runs("bash check.sh -v", "bash check.sh")
    assert rules.may_run("bash check.sh", "touch")


@pytest.mark.parametrize("entry", ["", "git *", "ls | wc"])
def test_an_entry_that_could_never_match_is_an_error(rules, entry):
    with pytest.raises(ValueError, match="git status"):
        rules.may_run("ls", [entry])


@pytest.mark.parametrize(
    "command",
    [
        "ls -la",
        "cat notes.txt src/*.py | head -5",
        "grep -n .env notes.txt",
        "grep -rn /api/ src",
        "grep -rn hello --include=*.py .",
        "cd src && cat ../notes.txt 2>&1 | wc",
        "find . -name '*.py' -type f",
        "mkdir -p a/b && echo hi > a/b/c",
        "cp notes.txt copy.txt",
    ],
)
def test_harmless_uses_of_files(rules, command):
    assert rules.only_touches(command, "workspace")
    assert not rules.may_touch_secret(command)


@pytest.mark.parametrize(
    "command",
    [
        "cat .env",
        "cat .e*",
        "cat .en?",
        "cat '.e'nv",
        "wc < .env",
        "cat link",
        "cat l*",
        "cd src && cat ../.env",
        "ls; cd src; cat up",
        "grep -r KEY",
        "grep KEY . -r",
        "grep -e KEY .env",
        "grep -R KEY src",
        "grep -r KEY --include='.*' .",
        "diff -rN src .",
        "mv .env x",
        "echo x > .env",
    ],
)
def test_ways_to_a_secret_file(rules, work, command):
    (work / "link").symlink_to(".env")
    (work / "src/up").symlink_to("../.env")
    assert rules.only_touches(command, "workspace")
    assert rules.may_touch_secret(command)


@pytest.mark.parametrize(
    "command",
    [
        "cat $(ls -a)",
        "cat .{e,f}nv",
        "cat .[e]nv",
        "ls -a | xargs cat",
        "find . -exec cat {} +",
        "find -files0-from notes.txt",
        "grep -f.env notes.txt",
        "grep --file .env notes.txt",
        "grep -d recurse KEY .",
        "sort --files0-from=notes.txt",
        "touch -- -r; grep KEY . *",
        "cp -r src d; cat d/x",
        "cd $x; ls",
        "cd; ls",
        "for i in 1 2; do cd ..; done; ls",
        "python app.py",
        "./cat notes.txt",
        "echo $KEY",
    ],
)
def test_unknown_files_may_be_anywhere_and_secret(rules, command):
    assert not rules.only_touches(command, "/")
    assert rules.may_touch_secret(command)


@pytest.mark.parametrize(
    "command",
    ["cat ../outside.txt", "cat ../*.txt", "ls ..", "cd ..; ls", "cd no; ls ..", "(cd src); ls .."],
)
def test_ways_out_of_the_folder(rules, command):
    assert rules.only_touches(command, "/")
    assert not rules.only_touches(command, "workspace")


def test_a_file_named_like_an_option(rules, work):
    (work / "-r").touch()
    assert rules.may_touch_secret("grep KEY . *")


@pytest.mark.skipif(not shutil.which("git"), reason="needs git")
def test_git_diff_depends_on_what_is_tracked(rules, work):
    subprocess.run(["git", "init", "-q"], check=True)
    subprocess.run(["git", "add", "src", "notes.txt"], check=True)
    for command in ("git diff", "git diff src", "git -C src status -s", "git log --oneline -5"):
        assert not rules.may_touch_secret(command)
    for command in ("git show HEAD:.env", "git log -p", "git diff HEAD~1", "git diff src --"):
        assert rules.may_touch_secret(command)
    assert rules.may_touch_secret("git log -pG.*") and rules.may_touch_secret("git diff -U HEAD~1")

    subprocess.run(["git", "add", "-f", ".env"], check=True)
    for command in ("git diff", "git diff .", "git diff --stat -U1", "git diff --cached"):
        assert rules.may_touch_secret(command)
    for command in ("git diff --stat", "git diff -- src", "git diff --cached notes.txt"):
        assert not rules.may_touch_secret(command)

    (work / "src/HEAD").touch()
    assert not rules.only_touches("git -C src status", "workspace")
