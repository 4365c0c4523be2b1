# A local file: dataset=file dataset.path=FILE
path: null
