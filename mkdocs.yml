site_name: xetile
site_dir: build/site
use_directory_urls: false # so that the site can be read from the disk
strict: true

theme:
  name: readthedocs
  highlightjs: false # it would be fetched from another host
  navigation_depth: 2

validation:
  nav:
    omitted_files: warn
    absolute_links: warn
  links:
    absolute_links: warn
    anchors: warn
    unrecognized_links: warn

hooks: [tools/api_pages.py]

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            allow_inspection: false # the source is read and never imported, so no device or optional package is needed
            docstring_style: null
            filters: public
            heading_level: 2
            line_length: 100
            merge_init_into_class: true
            separate_signature: true
            show_attribute_values: false
            show_bases: false
            show_if_no_docstring: true
            show_root_full_path: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false

nav:
  - Home: index.md
  - Installing: install.md
  - Tutorials:
      - kernels.md
      - gpt2.md
      - llama.md
  - Guides:
      - gemm.md
      - precision.md
      - arrays.md
      - epilogues.md
      - weights.md
      - nn.md
      - recording.md
      - tensors.md
      - views.md
      - tuning.md
      - kernel-tools.md
      - pytorch.md
      - dpnp.md
      - dpex.md
      - nvidia.md
      - mpi.md
      - xetla.md
      - troubleshooting.md
  - Reference:
      - tile.md
      - group-tiles.md
      - tensor-maps.md
      - hardware.md
      - devices.md
      - xe.md
      - machine-code.md
      - commands.md
      - performance.md
      - architecture.md
      - developing.md
      - glossary.md
      - api.md
