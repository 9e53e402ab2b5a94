repos:
  - repo: local
    hooks:
      - id: format
        name: format, lint and type-check
        entry: make format
        language: system
        pass_filenames: false
        types: [python]
