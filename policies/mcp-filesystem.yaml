# The reference filesystem server: it works freely in one folder, and never opens secret files.
#
#   gateway mcp install mcp-filesystem.yaml -- npx -y @modelcontextprotocol/server-filesystem ./workspace
#
# The folder is `workspace`, beside this file. To use another, replace that word throughout.
version: 1
name: mcp-filesystem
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
