"""A shared shell, processes and files in a container. Independent of models and rooms."""
