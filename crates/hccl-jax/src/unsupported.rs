//! The ABI's other functions, which must exist. Each prints why it fails.
//!
//! They declare no parameters, which is harmless where the caller clears the stack, as on x86-64
//! and AArch64.

use std::ffi::c_int;

use crate::error::Error;

fn refuse(name: &'static str) -> c_int {
    let error = Error::Unsupported(name);
    error.print();
    error.into_code()
}

/// Each symbol is `MPI`, an optional `X`, `ABI_` and a name. `result` makes its own from the code.
macro_rules! unsupported {
    ($prefix:literal -> $type:ty, $result:expr => $($name:ident)*) => {$(
        const _: () = {
            #[unsafe(export_name = concat!($prefix, "ABI_", stringify!($name)))]
            extern "C" fn fail() -> $type {
                $result(refuse(concat!($prefix, "_", stringify!($name))))
            }
        };
    )*};
}

unsupported! { "MPI" -> c_int, c_int::from =>
    Send Recv Get_count Bsend Ssend Rsend Buffer_attach Buffer_detach Ibsend Issend Irsend Test
    Request_free Waitany Testany Waitall Testall Waitsome Testsome Request_get_status Iprobe Probe
    Improbe Mprobe Mrecv Imrecv Cancel Test_cancelled Send_init Bsend_init Ssend_init Rsend_init
    Recv_init Start Startall Sendrecv_replace Type_contiguous Type_vector Type_create_hvector
    Type_indexed Type_create_hindexed Type_create_indexed_block Type_create_hindexed_block
    Type_create_struct Type_struct Type_create_subarray Type_create_darray Get_address Type_size
    Type_size_x Type_get_extent Type_get_extent_x Type_create_resized Type_get_true_extent
    Type_get_true_extent_x Type_commit Type_free Type_dup Get_elements Get_elements_x
    Type_get_envelope Type_get_contents Pack Unpack Pack_size Pack_external Unpack_external
    Pack_external_size Barrier Bcast Gather Gatherv Scatter Scatterv Allgatherv Alltoall Alltoallv
    Alltoallw Reduce Op_create Op_free Op_commutative Reduce_local Reduce_scatter_block Scan Exscan
    Ibarrier Ibcast Igather Igatherv Iscatter Iscatterv Iallgather Iallgatherv Ialltoall Ialltoallv
    Ialltoallw Ireduce Iallreduce Ireduce_scatter_block Ireduce_scatter Iscan Iexscan Group_size
    Group_rank Group_translate_ranks Group_compare Comm_group Group_union Group_intersection
    Group_difference Group_incl Group_excl Group_range_incl Group_range_excl Group_free Comm_compare
    Comm_dup Comm_dup_with_info Comm_idup Comm_create Comm_create_group Comm_split_type
    Comm_set_info Comm_get_info Comm_test_inter Comm_remote_size Comm_remote_group Intercomm_create
    Intercomm_merge Comm_create_keyval Comm_free_keyval Comm_set_attr Comm_get_attr Comm_delete_attr
    Win_create_keyval Win_free_keyval Win_set_attr Win_get_attr Win_delete_attr Type_create_keyval
    Type_free_keyval Type_set_attr Type_get_attr Type_delete_attr Comm_set_name Comm_get_name
    Type_set_name Type_get_name Win_set_name Win_get_name Cart_create Dims_create Graph_create
    Dist_graph_create_adjacent Dist_graph_create Topo_test Graphdims_get Graph_get Cartdim_get
    Cart_get Cart_rank Cart_coords Graph_neighbors_count Graph_neighbors Dist_graph_neighbors_count
    Dist_graph_neighbors Cart_shift Cart_sub Cart_map Graph_map Neighbor_allgather
    Neighbor_allgatherv Neighbor_alltoall Neighbor_alltoallv Neighbor_alltoallw Ineighbor_allgather
    Ineighbor_allgatherv Ineighbor_alltoall Ineighbor_alltoallv Ineighbor_alltoallw Get_version
    Get_library_version Get_processor_name Alloc_mem Free_mem Comm_create_errhandler
    Comm_set_errhandler Comm_get_errhandler Win_create_errhandler Win_set_errhandler
    Win_get_errhandler File_create_errhandler File_set_errhandler File_get_errhandler
    Errhandler_free Error_class Add_error_class Add_error_code Add_error_string Comm_call_errhandler
    Win_call_errhandler File_call_errhandler Init Initialized Abort Finalized Info_create Info_set
    Info_delete Info_get Info_get_valuelen Info_get_nkeys Info_get_nthkey Info_dup Info_free
    Comm_spawn Comm_get_parent Comm_spawn_multiple Open_port Close_port Comm_accept Comm_connect
    Publish_name Unpublish_name Lookup_name Comm_disconnect Comm_join Win_create Win_allocate
    Win_allocate_shared Win_shared_query Win_create_dynamic Win_attach Win_detach Win_free
    Win_get_group Win_set_info Win_get_info Put Get Accumulate Get_accumulate Fetch_and_op
    Compare_and_swap Rput Rget Raccumulate Rget_accumulate Win_fence Win_start Win_complete Win_post
    Win_wait Win_test Win_lock Win_lock_all Win_unlock Win_unlock_all Win_flush Win_flush_all
    Win_flush_local Win_flush_local_all Win_sync Grequest_start Grequest_complete
    Status_set_elements Status_set_elements_x Status_set_cancelled Query_thread File_open File_close
    File_delete File_set_size File_preallocate File_get_size File_get_group File_get_amode
    File_set_info File_get_info File_set_view File_get_view File_read_at File_read_at_all
    File_write_at File_write_at_all File_iread_at File_iread_at_all File_iwrite_at
    File_iwrite_at_all File_read File_read_all File_write File_write_all File_iread File_iread_all
    File_iwrite File_iwrite_all File_seek File_get_position File_get_byte_offset File_read_shared
    File_write_shared File_iread_shared File_iwrite_shared File_read_ordered File_write_ordered
    File_seek_shared File_get_position_shared File_read_at_all_begin File_read_at_all_end
    File_write_at_all_begin File_write_at_all_end File_read_all_begin File_read_all_end
    File_write_all_begin File_write_all_end File_read_ordered_begin File_read_ordered_end
    File_write_ordered_begin File_write_ordered_end File_get_type_extent Register_datarep
    File_set_atomicity File_get_atomicity File_sync Type_create_f90_real Type_create_f90_complex
    Type_create_f90_integer Type_match_size Status_f2c Status_c2f
}

unsupported! { "MPI" -> f64, |_| f64::NAN => Wtime Wtick }

// These give an address or a handle.
unsupported! { "MPI" -> usize, |_| 0 =>
    Aint_add Aint_diff Comm_f2c Comm_c2f Type_f2c Type_c2f Group_f2c Group_c2f Request_f2c
    Request_c2f File_f2c File_c2f Win_f2c Win_c2f Op_f2c Op_c2f Info_f2c Info_c2f Errhandler_f2c
    Errhandler_c2f Message_f2c Message_c2f
}

unsupported! { "MPIX" -> c_int, |_| 0 => Query_cuda_support Query_hip_support Query_ze_support }
