# Cloud instances, from the providers' pages: docs.aws.amazon.com/ec2/latest/instancetypes/ac.html,
# docs.cloud.google.com/compute/docs/gpus and MicrosoftDocs/azure-compute-docs.
#
#   inter_node_gbps   of the GPUs' network cards, without the host's own
#   network           tcp stands for any network that passes through the host's memory, as EFA does
#                     on the g5 and g6 families, which have no GPUDirect RDMA
#   node_cores        physical cores: half of the vCPUs at AWS and Google
#   peer_to_peer      false where users report none (NVIDIA/TensorRT-LLM issue 1034)

p4d.24xlarge:
  {cloud: aws, gpu: a100-40gb, gpus_per_node: 8, inter_node_gbps: 400, network: efa,
   node_memory_gib: 1152, node_cores: 48}
p4de.24xlarge:
  {cloud: aws, gpu: a100-80gb, gpus_per_node: 8, inter_node_gbps: 400, network: efa,
   node_memory_gib: 1152, node_cores: 48}
p5.48xlarge:
  {cloud: aws, gpu: h100-80gb, gpus_per_node: 8, inter_node_gbps: 3200, network: efa,
   node_memory_gib: 2048, node_cores: 96}
p5e.48xlarge:
  {cloud: aws, gpu: h200-141gb, gpus_per_node: 8, inter_node_gbps: 3200, network: efa,
   node_memory_gib: 2048, node_cores: 96}
p5en.48xlarge:
  {cloud: aws, gpu: h200-141gb, gpus_per_node: 8, inter_node_gbps: 3200, network: efa,
   node_memory_gib: 2048, node_cores: 96}
p6-b200.48xlarge:
  {cloud: aws, gpu: b200, gpus_per_node: 8, inter_node_gbps: 3200, network: efa,
   node_memory_gib: 2048, node_cores: 96}
g5.12xlarge:
  {cloud: aws, gpu: a10g-24gb, gpus_per_node: 4, inter_node_gbps: 40, network: tcp,
   node_memory_gib: 192, node_cores: 24, peer_to_peer: false}
g5.48xlarge:
  {cloud: aws, gpu: a10g-24gb, gpus_per_node: 8, inter_node_gbps: 100, network: tcp,
   node_memory_gib: 768, node_cores: 96, peer_to_peer: false}
g6.12xlarge:
  {cloud: aws, gpu: l4-24gb, gpus_per_node: 4, inter_node_gbps: 40, network: tcp,
   node_memory_gib: 192, node_cores: 24, peer_to_peer: false}
g6e.12xlarge:
  {cloud: aws, gpu: l40s-48gb, gpus_per_node: 4, inter_node_gbps: 100, network: tcp,
   node_memory_gib: 384, node_cores: 24}
g6e.48xlarge:
  {cloud: aws, gpu: l40s-48gb, gpus_per_node: 8, inter_node_gbps: 400, network: tcp,
   node_memory_gib: 1536, node_cores: 96}

a2-ultragpu-8g:
  {cloud: gcp, gpu: a100-80gb, gpus_per_node: 8, inter_node_gbps: 100, network: tcp,
   node_memory_gib: 1360, node_cores: 48}
a3-highgpu-8g:
  {cloud: gcp, gpu: h100-80gb, gpus_per_node: 8, inter_node_gbps: 800, network: tcpx,
   node_memory_gib: 1872, node_cores: 104}
a3-megagpu-8g:
  {cloud: gcp, gpu: h100-80gb, gpus_per_node: 8, inter_node_gbps: 1600, network: tcpxo,
   node_memory_gib: 1872, node_cores: 104}
a3-ultragpu-8g:
  {cloud: gcp, gpu: h200-141gb, gpus_per_node: 8, inter_node_gbps: 3200, network: roce,
   node_memory_gib: 2952, node_cores: 112}
a4-highgpu-8g:
  {cloud: gcp, gpu: b200, gpus_per_node: 8, inter_node_gbps: 3200, network: roce,
   node_memory_gib: 3968, node_cores: 112}
g2-standard-96:
  {cloud: gcp, gpu: l4-24gb, gpus_per_node: 8, inter_node_gbps: 100, network: tcp,
   node_memory_gib: 384, node_cores: 48}

ND96amsr_A100_v4:
  {cloud: azure, gpu: a100-80gb, gpus_per_node: 8, inter_node_gbps: 1600, network: infiniband,
   node_memory_gib: 1900, node_cores: 96}
ND96isr_H100_v5:
  {cloud: azure, gpu: h100-80gb, gpus_per_node: 8, inter_node_gbps: 3200, network: infiniband,
   node_memory_gib: 1900, node_cores: 96}
ND96isr_H200_v5:
  {cloud: azure, gpu: h200-141gb, gpus_per_node: 8, inter_node_gbps: 3200, network: infiniband,
   node_memory_gib: 1850, node_cores: 96}
ND96isr_MI300X_v5:
  {cloud: azure, gpu: mi300x, gpus_per_node: 8, inter_node_gbps: 3200, network: infiniband,
   node_memory_gib: 1850, node_cores: 96}
