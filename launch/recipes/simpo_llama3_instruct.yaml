# SimPO's published settings for Llama-3-Instruct: gamma / beta = 0.55. Not yet run at this size.
output: runs/simpo-llama3-instruct
model: {name: meta-llama/Meta-Llama-3-8B-Instruct}
data: {train: princeton-nlp/llama3-ultrafeedback, max_length: 2048}
loss: {type: simpo, beta: 2.5, gamma: 1.375}
optim: {lr: 1e-6}
train: {batch_size: 128}
