# The reference git server: it reads, stages, commits and branches in one repository.
#
#   gateway mcp install mcp-git.yaml -- uvx mcp-server-git --repository ./workspace
#
# The repository is `workspace`, beside this file. To use another, replace that word throughout.
version: 1
name: mcp-git
# The tools' arguments, for `gateway check` and `test` when they are given no server.
sources: [{schemas: definitions/mcp-git.json}]
defaults:
  # Unless the repository's own settings name you, add `read: [~/.gitconfig]` for your commits.
  sandbox: {write: [workspace]}
  rules:
    - id: outside-the-repository
      require: inside(args.repo_path, "workspace")
      reason: Only the repository in the workspace folder can be used.

tools:
  git_status: {effect: read}
  git_log: {effect: read}
  git_branch: {effect: read}
  git_diff_unstaged: &diff
    effect: read
    rules:
      # Each file's part of a diff starts with the lines `--- OLD` and `+++ NEW`.
      - &secret-in-diff
        id: secret-in-diff
        withhold: >-
          result.split("\n--- ").map(part, part.split("\n", 3)).exists(lines,
            lines.size() > 1 && lines[1].startsWith("+++ ")
            && secret_file([lines[0], lines[1]].map(name, "/" + name.replace('"', "").trim())))
        reason: This diff covers a file that may hold secrets. Show other files with git_show.
  git_diff_staged: *diff
  git_diff:
    effect: read
    rules:
      - {id: one-revision, deny: args.target.contains(":"), reason: Name a branch or a commit.}
      - *secret-in-diff
  git_show:
    effect: read
    rules:
      - id: secret-file
        deny: args.revision.split(":").exists(part, secret_file("/" + part))
        reason: This file may hold secrets. Ask the user for what you need from it.
      - *secret-in-diff

  git_add:
    effect: write
    rules:
      # A staged file shows in diffs. Folders are searched, and patterns always ask.
      - id: may-stage-a-secret
        ask: >-
          args.files.exists(file,
            (args.repo_path + file).matches("[*?:'\\[\\\\]")
            || may_touch_secret("cd '" + args.repo_path + "' && grep -r x -- '" + file + "'"))
        reason: This may stage a file that holds secrets.
  git_commit: {effect: write}
  git_create_branch: {effect: write}
  git_checkout: {effect: write}
  git_reset: {effect: irreversible}  # a version that was only staged is lost

tests:
  - {call: git_status, args: {repo_path: &repo "${POLICY_FOLDER}/workspace"}, expect: allow}
  - {call: git_status, args: {repo_path: /srv/other}, expect: deny, rule: outside-the-repository}
  - {call: git_diff, args: {repo_path: *repo, target: main}, expect: allow}
  - {call: git_diff, args: {repo_path: *repo, target: "main:.env"}, expect: deny, rule: one-revision}
  - {call: git_show, args: {repo_path: *repo, revision: HEAD}, expect: allow}
  - {call: git_show, args: {repo_path: *repo, revision: "HEAD:.env"}, expect: deny, rule: secret-file}
  - {call: git_add, args: {repo_path: *repo, files: [note.txt]}, expect: allow}
  - {call: git_add, args: {repo_path: *repo, files: [.env]}, expect: ask, rule: may-stage-a-secret}
  - {call: git_reset, args: {repo_path: *repo}, expect: ask}
  - name: a secret file that is tracked
    steps:
      - {call: git_diff_staged, args: {repo_path: *repo}, result: "\n--- a/note.txt\n+++ b/note.txt\n+a", expect: ok}
      - call: git_diff_staged
        args: {repo_path: *repo}
        result: "\n--- a/.env\n+++ /dev/null\n-KEY=1"
        expect: denied
        rule: secret-in-diff
