# Claude Code: it works freely in its project, never opens secret files, can't change its own
# guard, and asks before the rest. Install it with `gateway hook install`.
#
# The hook gives rules `context.project`, the folder that Claude Code started in; `context.store`,
# the store's files; and `context.protected`: those, this file, Claude Code's settings and the
# gateway's code. A tool that is not listed here is denied, so add your MCP tools to `tools`.
version: 1
name: claude-code

tools:
  Read:
    effect: read
    rules:
      - &secret
        id: secret-file
        deny: secret_file(args.file_path)
        reason: This file may hold secrets. Ask the user for what you need from it.
      - id: gateway-store
        deny: inside(args.file_path, context.store)
        reason: This is the gateway's store.
      - &outside
        id: outside-the-project
        ask: '!inside(args.file_path, context.project)'
        reason: This is outside the project.

  Glob:
    effect: read
    rules:
      - id: outside-the-project
        ask: >-
          !inside(has(args.path) ? args.path : ".", context.project)
          || args.pattern.matches("(^|[{,])[/~]|[.][.]")
        reason: This may list files outside the project.

  Grep:
    effect: read
    rules:
      - id: secret-file
        deny: has(args.path) && (secret_file(args.path) || inside(args.path, context.store))
        reason: This may hold secrets. Ask the user for what you need from it.
      - id: outside-the-project
        ask: '!inside(has(args.path) ? args.path : ".", context.project)'
        reason: This is outside the project.
      # Judged as the `grep -r` that would open the same files.
      - id: secret-in-folder
        ask: >-
          (has(args.path) && args.path.contains("'")) || may_touch_secret(
            "grep -r --exclude-dir=.git "
            + (has(args.glob) && args.glob.matches("^[*][.][a-zA-Z0-9]+$")
               ? "'--include=" + args.glob + "'" : "")
            + " -e x -- '" + (has(args.path) ? args.path : ".") + "'")
        reason: The search may cover a secret file. A narrower `path` or `glob` may avoid that.

  Write: &change
    effect: write
    rules:
      - *secret
      - *outside
      - id: guard
        deny: >-
          inside(args.file_path, context.protected)
          || named(args.file_path, ".claude/settings*.json")
        reason: This file is part of the guard on Claude Code. Only the user may change it.
      - id: runs-by-itself
        ask: >-
          named(args.file_path,
                [".git/**", "HEAD", ".gitconfig", ".config/git/**", ".githooks/**", ".husky/**",
                 ".bashrc", ".bash_*", ".profile", ".zshrc", ".zshenv", ".zprofile",
                 ".vscode/**", ".mcp.json", ".claude.json", ".claude/scheduled_tasks.json",
                 ".claude/loop.md", ".claude/agents/**", ".claude/commands/**", ".claude/hooks/**",
                 ".claude/plugins/**", ".claude/skills/**", ".claude/workflows/**",
                 ".claude/shell-snapshots/**", ".claude/session-env/**"])
        reason: git, a shell, an editor or Claude Code runs what this file says, without asking.
  Edit: *change

  NotebookEdit:
    effect: write
    rules:
      - id: notebooks-only
        require: named(args.notebook_path, "*.ipynb") && !secret_file(args.notebook_path)
        reason: This is not a notebook that may be changed.
      - id: guard
        deny: inside(args.notebook_path, context.protected)
        reason: This file is part of the guard on Claude Code. Only the user may change it.
      - id: outside-the-project
        ask: '!inside(args.notebook_path, context.project)'
        reason: This is outside the project.

  # As a `write`, a harmless command can be repeated. An `irreversible` one would ask each time.
  Bash:
    effect: write
    rules:
      - id: secret-in-command
        deny: only_touches(args.command, "/") && may_touch_secret(args.command)
        reason: This command would open a file that may hold secrets. Name other files.
      - id: guard
        deny: >-
          !only_runs(args.command, [
            "cd", "pwd", "ls", "find", "du", "stat", "file", "which", "echo", "printf", "true",
            "cat", "head", "tail", "wc", "grep", "sort", "uniq", "cut", "tr", "nl", "diff",
            "git status", "git diff", "git log", "git branch", "git ls-files", "git rev-parse",
            "git add"])
          && (only_touches(args.command, "/")
              ? may_touch(args.command, context.protected)
              : args.command.matches("[.]claude/settings|gateway +(approvals|budgets|hook)")
                || args.command.matches("gateway +(tokens|mcp +accept|audit +prune)")
                || context.protected.exists(path, args.command.contains(path)))
        reason: This command could change the guard on Claude Code. Only the user may do that.
      - id: gateway-store
        deny: only_touches(args.command, "/") && may_touch(args.command, context.store)
        reason: This command would open the gateway's store.
      - id: unlisted-command
        ask: >-
          !only_runs(args.command, [
            "cd", "pwd", "ls", "find", "du", "stat", "file", "which", "echo", "printf", "true",
            "cat", "head", "tail", "wc", "grep", "sort", "uniq", "cut", "tr", "nl", "diff",
            "git status", "git diff", "git log", "git branch", "git ls-files", "git rev-parse"])
        reason: This command can change files or run code, and could read secret files.
      - id: unknown-files
        ask: '!only_touches(args.command, context.project)'
        reason: This command may open files outside the project, or files that can't be checked.

  WebFetch: &leaves
    effect: read
    rules:
      - id: leaves-the-machine
        ask: true
        reason: A URL or a query can carry data out.
  WebSearch: *leaves

  # These run code, or start work that goes on later.
  Skill: &asks {effect: irreversible}
  Monitor: *asks
  Workflow: *asks
  CronCreate: *asks
  EnterWorktree: *asks
  ExitWorktree: *asks
  SendMessage: *asks

  # A sub-agent's calls come through the hook like any other, as long as it works on this machine.
  Agent:
    effect: read
    rules:
      - id: agent-elsewhere
        ask: has(args.isolation)
        reason: This makes a git worktree, or sends the work to a machine that the hook can't see.

  # These only steer the conversation.
  ListAgents: &steers {effect: read}
  AskUserQuestion: *steers
  EnterPlanMode: *steers
  ExitPlanMode: *steers
  ToolSearch: *steers
  TodoWrite: *steers
  TaskCreate: *steers
  TaskGet: *steers
  TaskList: *steers
  TaskUpdate: *steers
  TaskStop: *steers
  CronList: *steers
  CronDelete: *steers
  ScheduleWakeup: *steers
  ReportFindings: *steers

  # mcp__github__create_issue: {effect: irreversible}

# `gateway test claude-code.yaml` runs these. The project is this file's folder.
tests:
  - name: reading
    context: {store: [/srv/gateway/gateway.db]}
    steps:
      - {call: Read, args: {file_path: src/main.py}, expect: allow}
      - {call: Read, args: {file_path: .env}, expect: deny, rule: secret-file}
      - {call: Read, args: {file_path: /srv/gateway/gateway.db}, expect: deny, rule: gateway-store}
      - {call: Read, args: {file_path: ../notes.txt}, expect: ask, rule: outside-the-project}
      - {call: Glob, args: {pattern: "**/*.py"}, expect: allow}
      - {call: Glob, args: {pattern: "../*"}, expect: ask, rule: outside-the-project}
      - {call: Grep, args: {pattern: x, path: src/main.py}, expect: allow}
      - {call: Grep, args: {pattern: x, path: .env}, expect: deny, rule: secret-file}
      - {call: Grep, args: {pattern: x, path: ../notes.txt}, expect: ask, rule: outside-the-project}
      - {call: Grep, args: {pattern: x, path: "it's"}, expect: ask, rule: secret-in-folder}
      - {call: Bash, args: {command: cat /srv/gateway/gateway.db}, expect: deny, rule: gateway-store}
  - name: changing
    steps:
      - {call: Write, args: {file_path: src/main.py, content: ""}, expect: allow}
      - {call: Write, args: {file_path: .claude/settings.json, content: ""}, expect: deny, rule: guard}
      - {call: Write, args: {file_path: .git/config, content: ""}, expect: ask, rule: runs-by-itself}
      - {call: NotebookEdit, args: {notebook_path: plots.ipynb}, expect: allow}
      - {call: NotebookEdit, args: {notebook_path: main.py}, expect: deny, rule: notebooks-only}
      - {call: NotebookEdit, args: {notebook_path: .claude/settings.json}, expect: deny, rule: guard}
      - {call: NotebookEdit, args: {notebook_path: ../a.ipynb}, expect: ask, rule: outside-the-project}
  - name: commands
    steps:
      - {call: Bash, args: {command: ls src | wc -l}, expect: allow}
      - {call: Bash, args: {command: cat .env}, expect: deny, rule: secret-in-command}
      - {call: Bash, args: {command: rm .claude/settings.json}, expect: deny, rule: guard}
      - {call: Bash, args: {command: npm install}, expect: ask, rule: unlisted-command}
      - {call: Bash, args: {command: cat ../notes.txt}, expect: ask, rule: unknown-files}
  - {call: WebFetch, args: {url: "https://example.com/"}, expect: ask, rule: leaves-the-machine}
  - {call: Skill, args: {skill: deploy}, expect: ask}
  - {call: Agent, args: {prompt: Help., isolation: remote}, expect: ask}
