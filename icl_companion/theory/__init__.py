"""The paper: tensors in, tensors out. No files, plots or downloads."""
