// BKCL's functions that both stand-ins have.

BKCLResult_t bkcl_get_unique_id(BKCLUniqueId* id);
BKCLResult_t bkcl_init_rank(BKCLContext_t* context, int rank, int size, const BKCLUniqueId* id);
BKCLResult_t bkcl_destroy_context(BKCLContext_t context);
BKCLResult_t bkcl_group_start();
BKCLResult_t bkcl_group_end();

BKCLResult_t bkcl_all_reduce(BKCLContext_t context, const void* from, void* to, size_t count, BKCLDataType type,
                             BKCLOp op, XPUStream stream);
BKCLResult_t bkcl_broadcast(BKCLContext_t context, const void* from, void* to, size_t count, BKCLDataType type,
                            int root, XPUStream stream);
BKCLResult_t bkcl_reduce(BKCLContext_t context, const void* from, void* to, size_t count, BKCLDataType type,
                         BKCLOp op, int root, XPUStream stream);
BKCLResult_t bkcl_all_gather(BKCLContext_t context, const void* from, size_t count, void* to, BKCLDataType type,
                             XPUStream stream);
BKCLResult_t bkcl_reduce_scatter(BKCLContext_t context, const void* from, void* to, size_t count,
                                 BKCLDataType type, BKCLOp op, XPUStream stream);
BKCLResult_t bkcl_send(BKCLContext_t context, const void* from, size_t count, int peer, BKCLDataType type,
                       XPUStream stream);
BKCLResult_t bkcl_recv(BKCLContext_t context, void* to, size_t count, int peer, BKCLDataType type,
                       XPUStream stream);
