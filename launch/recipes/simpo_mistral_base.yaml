# SimPO's published settings for Mistral-Base: gamma / beta = 0.8. Not yet run at this size.
output: runs/simpo-mistral-base
model: {name: alignment-handbook/zephyr-7b-sft-full}
data: {train: "HuggingFaceH4/ultrafeedback_binarized:train_prefs", max_length: 1024}
loss: {type: simpo, beta: 2.0, gamma: 1.6}
optim: {lr: 3e-7}
train: {batch_size: 128}
