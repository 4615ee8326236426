"""The formats on disk, one to a file. Each has a subclass of `Reader`.

`apir.save` writes `native`, and `apir.load` reads that and `dcp`. For a new format of weights, add its reader to
`_open_file` in `huggingface.py`.
"""
