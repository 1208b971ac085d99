# Length-normalised DPO with Tulu 3's beta, for one machine with 8 x 80 GiB. Not yet run at this size.
output: runs/dpo-8b
deepspeed: zero3
model: {name: allenai/Llama-3.1-Tulu-3-8B-SFT}
data: {train: allenai/llama-3.1-tulu-3-8b-preference-mixture, eval_split: 0.005, max_length: 2048}
loss: {type: dpo, beta: 5, length_normalize: true}
optim: {lr: 5e-7, schedule: linear}
train: {batch_size: 128, eval_every: 200}
checkpoint: {every: 200}
