"""From result folders to pages: the Sphinx extension and the HTML build. Never imports torch."""
