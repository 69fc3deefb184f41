site_name: ppl_bandits
strict: true
hooks: [docs/site_hooks.py]
exclude_docs: |
  site_hooks.py
  __pycache__
theme:
  name: readthedocs
markdown_extensions: [tables]
validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            docstring_options: { warn_missing_types: false, warn_unknown_params: false }
            filters: ["!^_"]
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
nav:
  - Home: index.md
  - Results: results.md
  - Tutorial: tutorial.md
  - How-tos:
      [models.md, gallery.md, choosing-a-model.md, experiment.md, serving.md, late-rewards.md, storage.md, slates.md, catalogue.md, pricing.md, forgetting.md,
       best-arm.md, analyze.md, evaluation.md, simulation.md, diagnostics.md,
       tuning.md, plugins.md]
  - Explanations: [method.md, architecture.md]
  - Reference: [agent.md, samplers.md, saving.md, api.md]
  - Benchmarks:
      [benchmarks/README.md, benchmarks/fidelity.md, benchmarks/hard-posteriors.md, benchmarks/speed.md,
       benchmarks/service.md, benchmarks/late.md, benchmarks/evaluation.md, benchmarks/analysis.md,
       benchmarks/best-arm.md, benchmarks/tuning.md]
