site_name: sublace
site_description: Calibrated uncertainty for a trained PyTorch network, without retraining
strict: true
# The site opens from disk, and neither it nor its build downloads anything.
use_directory_urls: false
theme:
  name: material
  font: false
  features: [navigation.sections, content.code.copy]

nav:
  - Home: index.md
  - Start:
      - trained-network.md
      - scikit-learn.md
      - tables.md
      - examples.md
      - from-laplace-torch.md
  - Manual:
      - guide.md
      - likelihoods.md
      - subnetworks.md
      - choosing.md
      - priors.md
      - calibration.md
      - inference.md
      - sharing.md
      - groups.md
      - graphical.md
      - derived.md
      - serving.md
      - integrations.md
  - Look up:
      - reference.md
      - glossary.md
      - methods.md
      - file-format.md
  - Measurements:
      - under-shift.md
      - table-study.md
      - studies.md
      - benchmarks.md
      - models.md
  - Develop:
      - architecture.md
      - extending.md

hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

markdown_extensions:
  - md_in_html
  - pymdownx.highlight
  - pymdownx.superfences
  - toc:
      permalink: true
      toc_depth: 3

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [src]
          options:
            docstring_style: google
            docstring_section_style: list
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
