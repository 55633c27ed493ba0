/* The part of Vulkan that gingham and its bundles call, for cffi to read. Nothing compiles this. Handles are
 * kept as integers, and runs of fields that nothing reads as arrays. Only 64-bit systems are served. */

typedef uint64_t Handle;
typedef uint32_t u32;
typedef uint64_t u64;

/* Every structure about features is a header and some truth values. The longest has 55. */
typedef struct { u32 sType; void *pNext; u32 has[55]; } Features;

typedef struct { u32 sType; void *pNext; char *pApplicationName; u32 applicationVersion; char *pEngineName; u32 engineVersion, apiVersion; } ApplicationInfo;
typedef struct { u32 sType; void *pNext; u32 flags; ApplicationInfo *pApplicationInfo; u32 enabledLayerCount; char **ppEnabledLayerNames; u32 enabledExtensionCount; char **ppEnabledExtensionNames; } InstanceCreateInfo;
typedef struct { char extensionName[256]; u32 specVersion; } ExtensionProperties;
typedef struct { u32 queueFlags, queueCount, timestampValidBits, minImageTransferGranularity[3]; } QueueFamilyProperties;
typedef struct {
  u32 sType; void *pNext;
  u32 apiVersion, driverVersion, vendorID, deviceID, deviceType; char deviceName[256];
  uint8_t first_limits[236];
  u32 maxComputeSharedMemorySize, maxComputeWorkGroupCount[3], maxComputeWorkGroupInvocations, maxComputeWorkGroupSize[3];
  uint8_t more_limits[176];
  float timestampPeriod;
  uint8_t rest[100];
} PhysicalDeviceProperties2;
typedef struct { u32 sType; void *pNext; u32 driverID; char driverName[256], driverInfo[256]; uint8_t conformanceVersion[4]; } PhysicalDeviceDriverProperties;
typedef struct { u32 sType; void *pNext; u32 maxPerSetDescriptors; u64 maxMemoryAllocationSize; } PhysicalDeviceMaintenance3Properties;
typedef struct { u32 sType; void *pNext; u32 subgroupSize, supportedStages, supportedOperations, quadOperationsInAllStages; } PhysicalDeviceSubgroupProperties;
typedef struct { u32 sType; void *pNext; u32 minSubgroupSize, maxSubgroupSize, maxComputeWorkgroupSubgroups, requiredSubgroupSizeStages; } PhysicalDeviceSubgroupSizeControlProperties;
typedef struct { u32 sType; void *pNext; u32 independence[2], SignedZeroInfNanPreserve[3], DenormPreserve[3], DenormFlushToZero[3], RoundingModeRTE[3], RoundingModeRTZ[3]; } PhysicalDeviceFloatControlsProperties;
typedef struct { u32 sType; void *pNext; u32 shaderSMCount, shaderWarpsPerSM; } PhysicalDeviceShaderSMBuiltinsPropertiesNV;
typedef struct { u32 sType; void *pNext; u32 shaderCoreFeatures, activeComputeUnitCount; } PhysicalDeviceShaderCoreProperties2AMD;
typedef struct { u32 sType; void *pNext; u32 MSize, NSize, KSize, AType, BType, CType, ResultType, saturatingAccumulation, scope; } CooperativeMatrixPropertiesKHR;
typedef struct { u32 propertyFlags, heapIndex; } MemoryType;
typedef struct { u64 size; u32 flags; } MemoryHeap;
typedef struct { u32 sType; void *pNext; u32 memoryTypeCount; MemoryType memoryTypes[32]; u32 memoryHeapCount; MemoryHeap memoryHeaps[16]; } PhysicalDeviceMemoryProperties2;
typedef struct { u32 sType; void *pNext; u64 heapBudget[16], heapUsage[16]; } PhysicalDeviceMemoryBudgetPropertiesEXT;

int vkCreateInstance(InstanceCreateInfo *, void *, Handle *);
void *vkGetInstanceProcAddr(Handle, const char *);
int vkEnumeratePhysicalDevices(Handle, u32 *, Handle *);
int vkEnumerateDeviceExtensionProperties(Handle, const char *, u32 *, ExtensionProperties *);
void vkGetPhysicalDeviceQueueFamilyProperties(Handle, u32 *, QueueFamilyProperties *);
void vkGetPhysicalDeviceProperties2(Handle, PhysicalDeviceProperties2 *);
void vkGetPhysicalDeviceFeatures2(Handle, Features *);
void vkGetPhysicalDeviceMemoryProperties2(Handle, PhysicalDeviceMemoryProperties2 *);
typedef int (*GetCooperativeMatrixProperties)(Handle, u32 *, CooperativeMatrixPropertiesKHR *);

typedef struct { u32 sType; void *pNext; u32 flags, queueFamilyIndex, queueCount; float *pQueuePriorities; } DeviceQueueCreateInfo;
typedef struct { u32 sType; void *pNext; u32 flags, queueCreateInfoCount; DeviceQueueCreateInfo *pQueueCreateInfos; u32 enabledLayerCount; char **ppEnabledLayerNames; u32 enabledExtensionCount; char **ppEnabledExtensionNames; void *pEnabledFeatures; } DeviceCreateInfo;

int vkCreateDevice(Handle, DeviceCreateInfo *, void *, Handle *);
void vkDestroyDevice(Handle, void *);
void vkGetDeviceQueue(Handle, u32 family, u32 number, Handle *);

/* Memory */

typedef struct { u32 sType; void *pNext; u32 flags; u64 size; u32 usage, sharingMode, queueFamilyIndexCount, *pQueueFamilyIndices; } BufferCreateInfo;
typedef struct { u64 size, alignment; u32 memoryTypeBits; } MemoryRequirements;
typedef struct { u32 sType; void *pNext; u64 allocationSize; u32 memoryTypeIndex; } MemoryAllocateInfo;
typedef struct { u32 sType; void *pNext; u32 flags, deviceMask; } MemoryAllocateFlagsInfo;
typedef struct { u32 sType; void *pNext; Handle buffer; } BufferDeviceAddressInfo;

int vkCreateBuffer(Handle, BufferCreateInfo *, void *, Handle *);
void vkDestroyBuffer(Handle, Handle, void *);
void vkGetBufferMemoryRequirements(Handle, Handle, MemoryRequirements *);
int vkAllocateMemory(Handle, MemoryAllocateInfo *, void *, Handle *);
void vkFreeMemory(Handle, Handle, void *);
int vkBindBufferMemory(Handle, Handle buffer, Handle memory, u64 offset);
int vkMapMemory(Handle, Handle, u64 offset, u64 size, u32 flags, void **);
u64 vkGetBufferDeviceAddress(Handle, BufferDeviceAddressInfo *);

/* Pipelines */

typedef struct { u32 sType; void *pNext; u32 flags; size_t codeSize; void *pCode; } ShaderModuleCreateInfo;
typedef struct { u32 sType; void *pNext; u32 flags; size_t initialDataSize; void *pInitialData; } PipelineCacheCreateInfo;
typedef struct { u32 stageFlags, offset, size; } PushConstantRange;
typedef struct { u32 sType; void *pNext; u32 flags, setLayoutCount; Handle *pSetLayouts; u32 pushConstantRangeCount; PushConstantRange *pPushConstantRanges; } PipelineLayoutCreateInfo;
typedef struct { u32 sType; void *pNext; u32 requiredSubgroupSize; } PipelineShaderStageRequiredSubgroupSizeCreateInfo;
typedef struct { u32 sType; void *pNext; u32 flags, stage; Handle module; char *pName; void *pSpecializationInfo; } PipelineShaderStageCreateInfo;
typedef struct { u32 sType; void *pNext; u32 flags; PipelineShaderStageCreateInfo stage; Handle layout, basePipelineHandle; int basePipelineIndex; } ComputePipelineCreateInfo;

int vkCreateShaderModule(Handle, ShaderModuleCreateInfo *, void *, Handle *);
void vkDestroyShaderModule(Handle, Handle, void *);
int vkCreatePipelineCache(Handle, PipelineCacheCreateInfo *, void *, Handle *);
void vkDestroyPipelineCache(Handle, Handle, void *);
int vkGetPipelineCacheData(Handle, Handle, size_t *, void *);
int vkCreatePipelineLayout(Handle, PipelineLayoutCreateInfo *, void *, Handle *);
void vkDestroyPipelineLayout(Handle, Handle, void *);
int vkCreateComputePipelines(Handle, Handle cache, u32, ComputePipelineCreateInfo *, void *, Handle *);
void vkDestroyPipeline(Handle, Handle, void *);

/* Commands */

typedef struct { u32 sType; void *pNext; u32 flags, queueFamilyIndex; } CommandPoolCreateInfo;
typedef struct { u32 sType; void *pNext; Handle commandPool; u32 level, commandBufferCount; } CommandBufferAllocateInfo;
typedef struct { u32 sType; void *pNext; Handle renderPass; u32 subpass; Handle framebuffer; u32 occlusionQueryEnable, queryFlags, pipelineStatistics; } CommandBufferInheritanceInfo;
typedef struct { u32 sType; void *pNext; u32 flags; CommandBufferInheritanceInfo *pInheritanceInfo; } CommandBufferBeginInfo;
typedef struct { u32 sType; void *pNext; u32 srcAccessMask, dstAccessMask; } MemoryBarrier;
typedef struct { u64 srcOffset, dstOffset, size; } BufferCopy;
typedef struct { u32 sType; void *pNext; u32 flags, queryType, queryCount, pipelineStatistics; } QueryPoolCreateInfo;

int vkCreateCommandPool(Handle, CommandPoolCreateInfo *, void *, Handle *);
void vkDestroyCommandPool(Handle, Handle, void *);
int vkResetCommandPool(Handle, Handle, u32 flags);
int vkAllocateCommandBuffers(Handle, CommandBufferAllocateInfo *, Handle *);
int vkBeginCommandBuffer(Handle, CommandBufferBeginInfo *);
int vkEndCommandBuffer(Handle);
void vkCmdPipelineBarrier(Handle, u32 after, u32 before, u32 flags, u32, MemoryBarrier *, u32, void *, u32, void *);
void vkCmdBindPipeline(Handle, u32 point, Handle);
void vkCmdPushConstants(Handle, Handle layout, u32 stages, u32 offset, u32 size, const char *);
void vkCmdDispatch(Handle, u32, u32, u32);
void vkCmdExecuteCommands(Handle, u32, Handle *);
void vkCmdCopyBuffer(Handle, Handle source, Handle target, u32, BufferCopy *);
void vkCmdFillBuffer(Handle, Handle, u64 offset, u64 size, u32 word);
void vkCmdUpdateBuffer(Handle, Handle, u64 offset, u64 size, const char *);
int vkCreateQueryPool(Handle, QueryPoolCreateInfo *, void *, Handle *);
void vkDestroyQueryPool(Handle, Handle, void *);
void vkCmdResetQueryPool(Handle, Handle, u32 first, u32 count);
void vkCmdWriteTimestamp(Handle, u32 stage, Handle, u32 number);
int vkGetQueryPoolResults(Handle, Handle, u32 first, u32 count, size_t, void *, u64 stride, u32 flags);

/* Queues */

typedef struct { u32 sType; void *pNext; u32 semaphoreType; u64 initialValue; } SemaphoreTypeCreateInfo;
typedef struct { u32 sType; void *pNext; u32 flags; } SemaphoreCreateInfo;
typedef struct { u32 sType; void *pNext; u32 flags, semaphoreCount; Handle *pSemaphores; u64 *pValues; } SemaphoreWaitInfo;
typedef struct { u32 sType; void *pNext; u32 waitSemaphoreValueCount; u64 *pWaitSemaphoreValues; u32 signalSemaphoreValueCount; u64 *pSignalSemaphoreValues; } TimelineSemaphoreSubmitInfo;
typedef struct { u32 sType; void *pNext; u32 waitSemaphoreCount; Handle *pWaitSemaphores; u32 *pWaitDstStageMask; u32 commandBufferCount; Handle *pCommandBuffers; u32 signalSemaphoreCount; Handle *pSignalSemaphores; } SubmitInfo;

int vkCreateSemaphore(Handle, SemaphoreCreateInfo *, void *, Handle *);
void vkDestroySemaphore(Handle, Handle, void *);
int vkGetSemaphoreCounterValue(Handle, Handle, u64 *);
int vkWaitSemaphores(Handle, SemaphoreWaitInfo *, u64 nanoseconds);
int vkQueueSubmit(Handle, u32, SubmitInfo *, Handle fence);
