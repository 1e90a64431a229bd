# The manual as a site. scripts/site builds it.
site_name: Fulmen
docs_dir: build/site-pages
site_dir: build/site
use_directory_urls: false

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections, search.highlight]
  palette:
    - {media: "(prefers-color-scheme: light)", scheme: default, primary: indigo}
    - {media: "(prefers-color-scheme: dark)", scheme: slate, primary: indigo}

plugins:
  - search: {separator: '[\s\-,.:;=()\[\]{}"/]+'} # So that val_fraction finds data.val_fraction.

extra_css: [docs/site.css]

markdown_extensions:
  - pymdownx.superfences
  - toc: {permalink: true}

validation:
  absolute_links: warn
  anchors: warn
  omitted_files: warn
  unrecognized_links: warn

not_in_nav: |
  /*
  !/docs/

nav:
  - Home: README.md
  - Installing: docs/install.md
  - In C++:
      - docs/tutorial.md
      - docs/guide.md
      - docs/data.md
      - docs/own-loop.md
  - In Python:
      - docs/lightning.md
  - With the command:
      - docs/tables.md
      - docs/python-models.md
      - docs/series.md
      - docs/cli.md
  - In Fortran or C:
      - docs/solvers.md
  - Every run:
      - docs/checkpoints.md
      - docs/callbacks.md
      - docs/loggers.md
      - docs/sweeps.md
      - docs/deploying.md
      - docs/troubleshooting.md
  - Faster and larger:
      - docs/speed.md
      - docs/distributed.md
      - docs/clusters.md
      - docs/devices.md
      - docs/tpu.md
      - docs/scaling.md
  - Reference:
      - docs/reference/config.md
      - docs/reference/options.md
      - docs/reference/api.md
      - docs/reference/python.md
      - docs/reference/solver-api.md
      - docs/reference/hooks.md
      - docs/reference/training-rules.md
      - docs/reference/resuming.md
      - docs/reference/data-files.md
      - docs/reference/exported-models.md
      - docs/reference/logs.md
      - docs/reference/launchers.md
      - docs/reference/formats.md
      - docs/reference/from-lightning.md
      - docs/reference/lightning-table.md
      - docs/reference/limits.md
      - docs/reference/glossary.md
      - CHANGELOG.md
  - For contributors:
      - CONTRIBUTING.md
      - docs/contributing/architecture.md
      - docs/contributing/kernels.md
      - docs/contributing/tpu-tests.md
      - bench/README.md
