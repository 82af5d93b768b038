"""Adds, moves and removes quantizers. A placement is data, and one function applies it."""
