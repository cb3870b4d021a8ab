"""The JupyterLab explorer, built from stock ipywidgets."""
