repos:
  - repo: local
    hooks:
      - id: checks
        name: ruff, mypy and import-linter
        entry: make --silent checks
        language: system
        types_or: [python, toml]
        pass_filenames: false
