# The checks that need no compiler. They run through scripts/lint, which selects the tools' versions.
repos:
  - repo: local
    hooks:
      - id: clang-format
        name: C++ format
        entry: scripts/lint --only clang-format
        language: system
        files: \.(h|cpp|cu|cuh)$
        require_serial: true
      - id: includes
        name: Include rules
        entry: scripts/check-includes
        language: system
        files: ^(cairn|extras|apps|examples)/
        pass_filenames: false
      - id: shellcheck
        name: Shell scripts
        entry: scripts/lint --only shellcheck
        language: system
        files: ^(scripts/|\.ci/|tests/dist/run$)|\.sh$
        pass_filenames: false
      - id: python
        name: Python format, lint and types
        entry: scripts/lint --only python
        language: system
        files: \.py$|^pyproject\.toml$
        pass_filenames: false
      - id: doxygen
        name: API reference
        entry: scripts/lint --only doxygen
        language: system
        files: ^(cairn|extras)/.*\.h$|^Doxyfile$|^docs/(api\.md|doxygen\.sed)$
        pass_filenames: false
