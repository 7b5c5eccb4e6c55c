repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff
        entry: ruff check --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: ruff format --check --force-exclude
        language: system
        types: [python]
      - id: mypy
        name: mypy
        entry: sh -c 'mypy kit/h3_kit packages/*/h3_*/'
        language: system
        types: [python]
        pass_filenames: false
