# The reference filesystem server: it works freely in one folder, and never opens secret files.
#
#   gateway mcp install mcp-filesystem.yaml -- npx -y @modelcontextprotocol/server-filesystem ./workspace
#
# The folder is `workspace`, beside this file. To use another, replace that word throughout.
version: 1
name: mcp-filesystem
# The tools' arguments, for `gateway check` and `test` when they are given no server.
sources: [{schemas: definitions/mcp-filesystem.json}]
defaults:
  sandbox: {write: [workspace]}

tools:
  list_allowed_directories: {effect: read}

  read_text_file: &look
    effect: read
    rules:
      # The server reads any other path in a way of its own, so the rules would judge another file.
      - &plain
        id: plain-path
        require: args.path.startsWith("/") && !(args.path + "/").contains("/../")
        reason: Give the full path, without `..`. list_allowed_directories names the folder.
      - &inside
        id: outside-the-folder
        require: inside(args.path, "workspace")
        reason: Only files in the workspace folder can be used.
      - &secret
        id: secret-file
        deny: secret_file(args.path)
        reason: This file may hold secrets. Ask the user for what you need from it.
  read_file: *look
  read_media_file: *look
  get_file_info: *look
  list_directory: *look
  list_directory_with_sizes: *look
  directory_tree: *look
  search_files: *look
  read_multiple_files:
    effect: read
    rules:
      - {<<: *plain, require: 'args.paths.all(p, p.startsWith("/") && !(p + "/").contains("/../"))'}
      - {<<: *inside, require: 'inside(args.paths, "workspace")'}
      - {<<: *secret, deny: secret_file(args.paths)}

  write_file: &change
    effect: write
    rules:
      - *plain
      - *inside
      - *secret
      - id: runs-by-itself
        ask: named(args.path, [".git/**", ".githooks/**", ".husky/**", ".vscode/**"])
        reason: git or an editor runs what this file says, without asking.
  edit_file: *change
  create_directory: *change
  move_file:
    effect: irreversible
    rules:
      - <<: *plain
        require: '[args.source, args.destination].all(p, p.startsWith("/") && !(p + "/").contains("/../"))'
      - {<<: *inside, require: 'inside([args.source, args.destination], "workspace")'}
      - {<<: *secret, deny: 'secret_file([args.source, args.destination])'}

tests:
  - name: one file
    steps:
      - {call: read_text_file, args: {path: &note "${POLICY_FOLDER}/workspace/note.txt"}, expect: allow}
      - {call: read_text_file, args: {path: &env "${POLICY_FOLDER}/workspace/.env"}, expect: deny, rule: secret-file}
      - {call: read_text_file, args: {path: &out /srv/note.txt}, expect: deny, rule: outside-the-folder}
      - {call: read_text_file, args: {path: &short workspace/note.txt}, expect: deny, rule: plain-path}
      - {call: write_file, args: {path: *note, content: ""}, expect: allow}
      - call: write_file
        args: {path: "${POLICY_FOLDER}/workspace/.git/config", content: ""}
        expect: ask
        rule: runs-by-itself
  - name: several files
    steps:
      - {call: read_multiple_files, args: {paths: [*note]}, expect: allow}
      - {call: read_multiple_files, args: {paths: [*note, *env]}, expect: deny, rule: secret-file}
      - {call: read_multiple_files, args: {paths: [*note, *out]}, expect: deny, rule: outside-the-folder}
      - {call: read_multiple_files, args: {paths: [*note, *short]}, expect: deny, rule: plain-path}
  - name: moving
    steps:
      - {call: move_file, args: {source: *note, destination: *note}, expect: ask}
      - {call: move_file, args: {source: *env, destination: *note}, expect: deny, rule: secret-file}
      - {call: move_file, args: {source: *note, destination: *out}, expect: deny, rule: outside-the-folder}
      - {call: move_file, args: {source: *short, destination: *note}, expect: deny, rule: plain-path}
