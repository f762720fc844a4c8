site_name: lemjax
site_description: The Learnable Evolution Model on JAX
theme:
  features: [content.code.copy, navigation.sections, navigation.tabs]
markdown_extensions:
  - admonition
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters: ["!^_"]
            members_order: source
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - index.md
  - Guide:
      - guide/running.md
      - guide/spaces.md
      - guide/choosing.md
      - guide/lem.md
      - guide/discrete.md
      - guide/lem3.md
      - guide/algorithms.md
      - guide/pareto.md
      - guide/external.md
      - guide/checkpoints.md
      - guide/gpu.md
      - guide/studies.md
      - guide/sweeps.md
      - guide/bridges.md
      - guide/water.md
      - guide/coils.md
  - Reference:
      - reference/running.md
      - reference/results.md
      - reference/spaces.md
      - reference/algorithms.md
      - reference/extending.md
      - reference/experiments.md
      - reference/analysis.md
      - reference/applications.md
  - Benchmarks:
      - benchmarks/index.md
      - benchmarks/lem.md
      - benchmarks/small-budgets.md
      - benchmarks/optuna.md
      - benchmarks/asynchronous.md
      - benchmarks/discrete.md
      - benchmarks/lem3.md
      - benchmarks/algorithms.md
      - benchmarks/pareto.md
      - benchmarks/speed.md
      - benchmarks/gpu.md
      - benchmarks/knnga-study.md
      - benchmarks/water.md
      - benchmarks/coils.md
