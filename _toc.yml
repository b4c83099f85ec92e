format: jb-book
root: index
parts:
  - caption: The dual model
    chapters:
      - file: book/dual_model/lemma_1
        sections:
          - file: notebooks/lemma_1
