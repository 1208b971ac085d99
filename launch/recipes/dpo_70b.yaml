# Length-normalised DPO for four or more machines with 8 x 80 GiB. Not yet run at this size.
# A checkpoint takes about 850 GB, and there are three while one is being saved.
output: runs/dpo-70b
deepspeed: zero3
model: {name: allenai/Llama-3.1-Tulu-3-70B-SFT}
data: {train: allenai/llama-3.1-tulu-3-70b-preference-mixture, eval_split: 0.005, max_length: 2048}
loss: {type: dpo, beta: 5, length_normalize: true}
optim: {lr: 2e-7, schedule: linear}
train: {batch_size: 128, token_budget: 6144, eval_every: 200}
checkpoint: {every: 200}
