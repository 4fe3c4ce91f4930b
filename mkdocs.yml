site_name: ppl
site_description: Probabilistic programming on PyTorch, with Pyro's API and a native compiler
strict: true
use_directory_urls: false # So that the site can be read from disk.
exclude_docs: /tools/
hooks: [docs/tools/site_hooks.py]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.footer, navigation.sections]
extra_css: [site.css]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: { permalink: true, toc_depth: 3 }

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: sphinx
            docstring_options: { warn_missing_types: false }
            extensions: [docs/tools/made_at_import.py, docs/tools/fence_examples.py]
            show_attribute_values: false
            show_root_heading: true
            show_source: false
            show_bases: false
            merge_init_into_class: true
            separate_signature: true
            filters: ["!^_"]

nav:
  - Home: index.md
  - Lessons:
      - lessons/01_coin.md
      - lessons/02_regression.md
      - lessons/03_shapes.md
      - lessons/04_hierarchy.md
      - lessons/05_discrete.md
      - lessons/06_networks.md
      - lessons/07_flows.md
      - lessons/08_handlers.md
      - lessons/09_survival.md
      - lessons/10_series.md
      - lessons/11_gaussian_processes.md
  - Manual:
      - fit.md
      - results.md
      - recipes.md
      - models.md
      - series.md
      - distributions.md
      - modules.md
      - guides.md
      - objectives.md
      - enumeration.md
      - svi.md
      - optimizers.md
      - prediction.md
      - mcmc.md
      - importance.md
      - handlers.md
      - checkpoints.md
      - scaling.md
      - devices.md
      - errors.md
      - from-pyro.md
  - Internals:
      - architecture.md
      - compiler.md
      - performance.md
      - contributing.md
  - API reference:
      - api/ppl.md
      - api/poutine.md
      - api/distributions.md
      - api/infer.md
      - api/autoguide.md
      - api/optim.md
      - api/contrib.md
