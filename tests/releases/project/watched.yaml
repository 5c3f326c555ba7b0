run: python watched.py
resources: {nodes: 2}
inputs: {loose: "s3://release/loose/", uploaded: ../dataset, weights: "run://finished/latest"}
secrets: [SAMPLE_TOKEN]
packages: [--no-index, wheels/greeting-1.0-py3-none-any.whl]
