/* Both cffi and dispatch.c read this. Vulkan's handles are kept as integers. */

typedef struct {
  void (*vkCmdPipelineBarrier)(uint64_t commands, uint32_t after, uint32_t before, uint32_t flags, uint32_t count, const void *barriers,
                               uint32_t buffer_count, const void *buffers, uint32_t image_count, const void *images);
  void (*vkCmdBindPipeline)(uint64_t commands, uint32_t point, uint64_t pipeline);
  void (*vkCmdPushConstants)(uint64_t commands, uint64_t layout, uint32_t stages, uint32_t offset, uint32_t size, const void *values);
  void (*vkCmdDispatch)(uint64_t commands, uint32_t x, uint32_t y, uint32_t z);
} VulkanFunctions;
extern VulkanFunctions vk;

/* A kernel is pushed the 64-bit address of its table, and the 32-bit number of its first group. */
enum { PUSHED_BYTES = 12 };

/* The barrier may be NULL. */
void record_dispatch(uint64_t commands, uint32_t after, const void *barrier, uint64_t pipeline, uint64_t layout, uint64_t table,
                     uint32_t first, uint32_t groups);
