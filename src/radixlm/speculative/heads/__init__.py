"""Draft heads: small networks that draft from the model's hidden states, which are called its features here.

Each module defines one kind of head, and reads it from its published config and tensor names.
"""
