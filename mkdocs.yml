site_name: fewpixels
site_description: Measure how few pixels, changed by how little, make an image classifier wrong.
# The built pages open straight from disk, and fetch nothing.
use_directory_urls: false
exclude_docs: |
  hooks.py
  __pycache__/

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]

extra_css: [wide.css]
hooks: [docs/hooks.py]
watch: [src]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            heading_level: 3
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            show_bases: false
            separate_signature: true
            members_order: source
            inherited_members: true
            merge_init_into_class: true
            filters: ["!^_"]

nav:
  - Tutorial: index.md
  - How to:
      - how-to/own-model.md
      - how-to/ci-gate.md
      - how-to/radar-chips.md
      - how-to/hardening.md
      - how-to/certify.md
      - how-to/compare.md
      - how-to/extend-a-run.md
      - how-to/large-runs.md
      - how-to/own-attack.md
      - how-to/generator.md
      - how-to/reproduce.md
  - Concepts:
      - concepts/threat-model.md
      - concepts/verdict.md
      - concepts/search.md
      - concepts/certificate.md
      - concepts/optimised-model.md
  - Reference:
      - reference/command-line.md
      - reference/api.md
      - reference/models.md
      - reference/data.md
      - reference/attacks.md
      - reference/baselines.md
      - reference/training.md
      - reference/findings.md
      - reference/report.md
      - reference/run-folder.md
      - reference/model-file.md
      - reference/limits.md
      - reference/benchmarks.md
      - The papers' tables:
          - What they show: reference/papers.md
          - SAIF: tables/saif.md
          - FSAA: tables/fsaa.md
