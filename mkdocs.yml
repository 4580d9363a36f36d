site_name: gpuemu
site_description: Catch silently wrong GPU kernels, without a GPU.
site_dir: build/docs
use_directory_urls: false # so that the pages open from disk; search needs `mkdocs serve`

theme:
  name: readthedocs
  highlightjs: false # it would need the network
extra_css: [manual.css]

markdown_extensions:
  - pymdownx.highlight: { noclasses: true }
  - pymdownx.superfences
  - toc: { permalink: true }

# Under --strict, each of these fails the build.
validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

nav:
  - Home: index.md
  - Tutorial: tutorial.md
  - install.md
  - comparison.md
  - Guides:
      - guide-triton.md
      - guide-cuda.md
      - guide-generated.md
      - guide-staging.md
      - testing.md
      - guide-ci.md
      - explain.md
      - debugging.md
  - "Reference: checks":
      - fuzzing.md
      - guidance.md
      - ops.md
      - inference-ops.md
      - oracle.md
      - calibration.md
      - failures.md
      - seeds.md
      - judge.md
  - "Reference: emulation":
      - emulator.md
      - sanitizer.md
      - engines.md
      - compile.md
      - cuda.md
      - cuda-sanitizer.md
      - streams.md
      - pallas.md
  - "Reference: live calls":
      - live.md
      - staging.md
      - live-models.md
      - jax-tensorflow.md
  - "Reference: projects":
      - ci.md
      - report.md
      - lint.md
      - any-language.md
      - serve.md
      - numa.md
      - plugins.md
      - architecture.md
  - Evidence:
      - evidence.md
      - mutation.md
      - rare-faults.md
      - field-bugs.md
      - real-code.md
      - emulator-fidelity.md
      - speed.md
