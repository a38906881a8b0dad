// The runtime's functions that both stand-ins have.

int xpu_device_count(int* count);
int xpu_set_device(int device);
int xpu_current_device(int* device);
int xpu_device_get_attr(uint64_t* value, XPUDeviceAttr attribute, int device);

int xpu_malloc(void** pointer, uint64_t bytes, XPUMemoryKind kind = XPU_MEM_MAIN);
int xpu_free(void* pointer);
int xpu_memcpy(void* to, const void* from, uint64_t bytes, XPUMemcpyKind kind);

int xpu_stream_create(XPUStream* stream);
int xpu_stream_destroy(XPUStream stream);
int xpu_wait(XPUStream stream = nullptr);
int xpu_stream_wait_event(XPUStream stream, XPUEvent event);

int xpu_event_create(XPUEvent* event);
int xpu_event_record(XPUEvent event, XPUStream stream = nullptr);
int xpu_event_wait(XPUEvent event);
