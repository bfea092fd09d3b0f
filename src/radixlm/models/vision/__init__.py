"""Vision-language families: a text family, and a tower that turns files into its input."""
