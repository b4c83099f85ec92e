name: icl-companion
channels: [conda-forge, nodefaults]
dependencies:
  - python=3.11
  - pytorch-cpu>=2.6
  - jupyter-book=1.0.4.post1
  - ipykernel
  - jupytext
  - matplotlib-base
  - pandas
  - papermill>=2.7
  - psutil
  - rich
  - scipy
  - seaborn-base
  - typer
  - pip
  - pip:
      - --editable .  # with whatever else pyproject.toml lists
