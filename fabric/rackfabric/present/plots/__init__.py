"""Figures. Importing any module here imports matplotlib, so do it only when one is drawn."""
