name: sample
run: python committing.py ${{params}}
inputs: {data: "s3://release/packed/"}
params: {lr: 0.1, fail: false}
packages: [--no-index, wheels/greeting-1.0-py3-none-any.whl]
checkpoints: {keep: 2, best: score, watch: false}
