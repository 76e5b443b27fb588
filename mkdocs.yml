site_name: leanrec
site_dir: build/site
use_directory_urls: false
strict: true
hooks: [scripts/site_files.py]
theme: {name: readthedocs, highlightjs: false}
validation: {anchors: warn}
nav:
  - index.md
  - coming-from.md
  - Guide: [training.md, data.md, outcomes.md, explaining.md, recommending.md, layers.md, deployment.md, scale.md]
  - Methods:
      - methods/adaptive.md
      - methods/dhe.md
      - methods/pep.md
      - methods/residual.md
      - methods/local.md
      - methods/darts.md
      - methods/pq.md
      - methods/robe.md
      - methods/tt.md
      - methods/baselines.md
  - Look-up: [benchmarks.md, reference.md, file-format.md, changelog.md]
  - Working on it: [architecture.md, contributing.md]
