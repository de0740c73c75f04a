# The fast half of `make lint`, with the tools of .venv, so that a commit and CI use one version.
repos:
  - repo: local
    hooks:
      - id: ruff
        name: ruff check
        entry: .venv/bin/ruff check --fix --force-exclude
        language: system
        types: [python]
      - id: ruff-format
        name: ruff format
        entry: .venv/bin/ruff format --force-exclude
        language: system
        types_or: [python, markdown]
      - id: clang-format
        name: clang-format
        entry: .venv/bin/clang-format -i
        language: system
        files: \.(cu|cuh|cpp|h)$
      - id: import-linter
        name: import-linter
        entry: .venv/bin/lint-imports
        language: system
        files: ^packattn/.*\.py$
        pass_filenames: false
