"""The JPEG and PNG parsers of the CPU back end, which decode only a window of a picture.

The parsers are numba kernels that read untrusted bytes through raw addresses. They decline any file
that is unusual or damaged, and a library then decodes that file. Only `imaging.cpu` imports them.
"""
