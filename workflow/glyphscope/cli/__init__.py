"""The `glyphscope` command."""
