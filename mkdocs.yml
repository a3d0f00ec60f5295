# `mkdocs build` makes the whole site. It needs the `docs` extra, npm and the git history.
site_name: normkit
site_description: Fast, accurate batch, layer, RMS, group and instance normalization with gradients
site_url: !ENV [SITE_URL, "http://127.0.0.1:8000/"]
strict: true
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn
exclude_docs: |
  /_tools/
  /examples/
  /experiments/
  /measurements/
  *.toml
hooks: [docs/_tools/hooks.py]

theme:
  name: material
  font: false
  icon:
    logo: material/chart-bell-curve
  favicon: assets/favicon.svg
  features: [content.code.copy, content.tabs.link, navigation.footer, navigation.sections]
  palette:
    - media: "(prefers-color-scheme: light)"
      scheme: default
      toggle: {icon: material/weather-night, name: Dark theme}
    - media: "(prefers-color-scheme: dark)"
      scheme: slate
      toggle: {icon: material/weather-sunny, name: Light theme}
extra_css: [assets/site.css]

# Pages take their titles from their first headings.
nav:
  - index.md
  - Concepts:
      - concepts/axes.md
      - concepts/gradient.md
      - concepts/batches.md
      - concepts/choosing.md
  - Experiments:
      - experiments/transformer.md
      - experiments/batch-size.md
      - experiments/padding.md
      - experiments/linear.md
  - Guides:
      - guides/training.md
      - guides/padding.md
      - guides/transformer.md
      - guides/fusion.md
      - guides/folding.md
      - guides/standardize.md
      - guides/pytorch.md
      - guides/jax.md
      - guides/dask.md
      - guides/gpu.md
      - guides/distributed.md
      - guides/runtime.md
      - guides/coming-from.md
  - Measurements:
      - accuracy.md
      - performance.md
      - timings.md
  - API:
      - api/functions.md
      - api/statistics.md
      - api/layers.md
      - api/torch.md
  - Project:
      - glossary.md
      - architecture.md
      - changelog.md

markdown_extensions:
  - admonition
  - attr_list
  - md_in_html
  - toc:
      permalink: true
      slugify: !!python/object/apply:pymdownx.slugs.slugify {kwds: {case: lower}}
  - pymdownx.arithmatex: {generic: true}
  - pymdownx.highlight
  - pymdownx.superfences
  - pymdownx.tabbed: {alternate_style: true}
  - pymdownx.snippets:
      base_path: [docs/examples]
      check_paths: true
      dedent_subsections: true

plugins:
  - search:
      # jieba marks the ends of Chinese words with \u200b.
      separator: '[\s\u200b\u3000\-,.:;!?()\[\]="/，。、：；！？（）“”„]+'
      # A tag is a query for which its page comes first: see docs/_tools/search.js.
      fields: {tags: {boost: 1}}
  - i18n:
      docs_structure: folder
      reconfigure_search: false # hooks.py gives each language its own index
      languages:
        - locale: en
          name: English
          default: true
        - locale: de
          name: Deutsch
          site_description: Schnelle, genaue Batch-, Schicht-, RMS-, Gruppen- und Instanznormalisierung mit Gradienten
          theme:
            palette: [{toggle: {name: Dunkles Design}}, {toggle: {name: Helles Design}}]
          nav_translations:
            Concepts: Grundlagen
            Experiments: Experimente
            Guides: Anleitungen
            Measurements: Messungen
            API: API-Referenz
            Project: Projekt
        - locale: zh
          name: 中文
          site_description: 快速、精确的批量、层、RMS、组和实例归一化，支持梯度计算
          theme:
            palette: [{toggle: {name: 深色主题}}, {toggle: {name: 浅色主题}}]
          nav_translations:
            Concepts: 原理
            Experiments: 实验
            Guides: 指南
            Measurements: 实测数据
            API: API 参考
            Project: 项目
  - autorefs: {resolve_closest: true}
  - mkdocstrings:
      custom_templates: docs/_tools/templates
      handlers:
        python:
          paths: [src]
          options:
            docstring_section_style: list
            filters: ["!^_", "^__call__$"]
            heading_level: 3
            line_length: 72
            members_order: source
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_full_path: false
            show_root_heading: true
            show_source: false
