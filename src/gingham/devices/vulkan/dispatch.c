/* Records the four commands of a Vulkan launch. Eager code pays for each call that Python makes. */
#include <stddef.h>
#include <stdint.h>

#include "dispatch.h"

VulkanFunctions vk;

void record_dispatch(uint64_t commands, uint32_t after, const void *barrier, uint64_t pipeline, uint64_t layout, uint64_t table,
                     uint32_t first, uint32_t groups) {
  enum { KERNELS = 0x800, COMPUTE_POINT = 1, COMPUTE_STAGE = 0x20 };
  const struct { uint64_t table; uint32_t first; } pushed = {table, first};
  if (barrier) vk.vkCmdPipelineBarrier(commands, after, KERNELS, 0, 1, barrier, 0, NULL, 0, NULL);
  vk.vkCmdBindPipeline(commands, COMPUTE_POINT, pipeline);
  vk.vkCmdPushConstants(commands, layout, COMPUTE_STAGE, 0, PUSHED_BYTES, &pushed);
  vk.vkCmdDispatch(commands, groups, 1, 1);
}
