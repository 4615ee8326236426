"""An estimate as one self-contained page, and its timeline as a Chrome trace."""
