# The hooks use the tools in .env (`make env`), so their versions are those of CI.
repos:
  - repo: local
    hooks:
      - id: ruff-check
        name: ruff check
        entry: .env/bin/ruff check --fix
        language: system
        types_or: [python, pyi, jupyter]
      - id: ruff-format
        name: ruff format
        entry: .env/bin/ruff format
        language: system
        types_or: [python, pyi, jupyter]
      - id: mypy
        name: mypy
        entry: .env/bin/mypy
        language: system
        files: ^mnnlab/
        pass_filenames: false
      - id: import-contracts
        name: import contracts
        entry: .env/bin/lint-imports
        language: system
        files: ^mnnlab/
        pass_filenames: false
