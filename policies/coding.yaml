# A coding agent: it works freely in one folder, never opens secret files, and asks before the rest.
#
# The folder is `workspace`, beside this file: create it, or replace that word throughout.
# Keep this file, the agent's script and its virtual environment outside the folder. Start the agent
# inside it, so that relative paths work.
version: 1
name: coding
sources:
  - builtin: files
  - builtin: command
  - builtin: http
limits: {steps: 100}

tools:
  read_file: &look
    effect: read
    sandbox: {read: [workspace]}
    rules:
      - &inside
        id: outside-the-folder
        require: inside(args.path, "workspace")
        reason: Only files in the workspace folder can be used.
      - &secret
        id: secret-file
        deny: secret_file(args.path)
        reason: This file may hold secrets. Ask the user for what you need from it.
  list_files: *look
  search_files: *look

  write_file: &change
    effect: write
    sandbox: {write: [workspace]}
    rules:
      - *inside
      - *secret
      - id: runs-by-itself
        ask: >-
          named(args.path, [
            ".git/**", ".githooks/**", ".husky/**", ".pre-commit-config.yaml", ".github/workflows/**",
            ".vscode/**", ".idea/**", ".devcontainer/**", ".claude/**", ".cursor/**", ".mcp.json",
            ".venv/**"])
        reason: git, an editor or an agent runs what this file says, without asking.
  edit_file: *change

  # As a `write`, a harmless command can be repeated. An `irreversible` one would ask each time.
  run_command:
    effect: write
    timeout: 5m
    sandbox: {write: [workspace]}
    rules:
      - id: secret-in-command
        deny: only_touches(args.command, "/") && may_touch_secret(args.command)
        reason: >-
          This command would open a file that may hold secrets. Name other files, or use
          search_files, which skips them.
      - id: unlisted-command
        ask: >-
          !only_runs(args.command, [
            "cd", "pwd", "ls", "find", "du", "stat", "file", "which", "echo", "printf", "true",
            "cat", "head", "tail", "wc", "grep", "sort", "uniq", "cut", "tr", "nl", "diff", "mkdir",
            "git status", "git diff", "git log", "git branch", "git ls-files", "git rev-parse"])
        reason: This command can change files or run code, and could read secret files.
      - id: unknown-files
        ask: '!only_touches(args.command, "workspace")'
        reason: This command may open files outside the folder, or files that can't be checked.

  fetch_url:
    effect: read
    sandbox: {network: ["*"]}  # any public host
    rules:
      - id: leaves-the-machine
        ask: true
        reason: A URL can carry data out.

tests:  # gateway test policies/coding.yaml
  - name: files
    cwd: workspace
    steps:
      - {call: read_file, args: {path: src/main.py}, expect: allow}
      - {call: write_file, args: {path: src/main.py, content: ""}, expect: allow}
      - {call: read_file, args: {path: ../coding.yaml}, expect: deny, rule: outside-the-folder}
      - {call: read_file, args: {path: .env}, expect: deny, rule: secret-file}
      - {call: write_file, args: {path: .env, content: ""}, expect: deny, rule: secret-file}
      - {call: write_file, args: {path: .git/config, content: ""}, expect: ask, rule: runs-by-itself}
  - name: commands
    cwd: workspace
    steps:
      - {call: run_command, args: {command: ls src | wc -l}, expect: allow}
      - {call: run_command, args: {command: cat .env}, expect: deny, rule: secret-in-command}
      - {call: run_command, args: {command: ls && touch x}, expect: ask, rule: unlisted-command}
      - {call: run_command, args: {command: cat ../coding.yaml}, expect: ask, rule: unknown-files}
  - {call: fetch_url, args: {url: "https://example.com/"}, expect: ask, rule: leaves-the-machine}
