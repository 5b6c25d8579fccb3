func.func @main(%in0: tensor<2x5xf32>, %in1: tensor<1xi64>, %in2: tensor<2x1xf32>) -> (tensor<2x5xf32>, tensor<1xi64>) {
  %v0 = "stablehlo.constant"() {value = dense<5> : tensor<i64>} : () -> (tensor<i64>)
  %v1 = "stablehlo.broadcast_in_dim"(%v0) {broadcast_dimensions = array<i64>} : (tensor<i64>) -> (tensor<1xi64>)
  %v2 = "stablehlo.compare"(%in1, %v1) {comparison_direction = #stablehlo<comparison_direction GE>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<1xi64>, tensor<1xi64>) -> (tensor<1xi1>)
  %v3 = "stablehlo.constant"() {value = dense<0> : tensor<i64>} : () -> (tensor<i64>)
  %v4 = "stablehlo.broadcast_in_dim"(%v3) {broadcast_dimensions = array<i64>} : (tensor<i64>) -> (tensor<1xi64>)
  %v5 = "stablehlo.compare"(%in1, %v4) {comparison_direction = #stablehlo<comparison_direction LT>, compare_type = #stablehlo<comparison_type SIGNED>} : (tensor<1xi64>, tensor<1xi64>) -> (tensor<1xi1>)
  %v6 = "stablehlo.or"(%v5, %v2) : (tensor<1xi1>, tensor<1xi1>) -> (tensor<1xi1>)
  %v7 = "stablehlo.constant"() {value = dense<-9223372036854775808> : tensor<i64>} : () -> (tensor<i64>)
  %v8 = "stablehlo.constant"() {value = dense<1> : tensor<i64>} : () -> (tensor<i64>)
  %v9 = "stablehlo.add"(%v7, %v8) : (tensor<i64>, tensor<i64>) -> (tensor<i64>)
  %v10 = "stablehlo.broadcast_in_dim"(%v9) {broadcast_dimensions = array<i64>} : (tensor<i64>) -> (tensor<1xi64>)
  %v11 = "stablehlo.maximum"(%in1, %v10) : (tensor<1xi64>, tensor<1xi64>) -> (tensor<1xi64>)
  %v12 = "stablehlo.broadcast_in_dim"(%v7) {broadcast_dimensions = array<i64>} : (tensor<i64>) -> (tensor<1xi64>)
  %v13 = "stablehlo.select"(%v6, %v11, %v12) : (tensor<1xi1>, tensor<1xi64>, tensor<1xi64>) -> (tensor<1xi64>)
  %v14 = "stablehlo.constant"() {value = dense<-9223372036854775808> : tensor<i64>} : () -> (tensor<i64>)
  %v15 = "stablehlo.reduce"(%v13, %v14) ({
  ^bb0(%v16: tensor<i64>, %v17: tensor<i64>):
  %v18 = "stablehlo.maximum"(%v16, %v17) : (tensor<i64>, tensor<i64>) -> (tensor<i64>)
  "stablehlo.return"(%v18) : (tensor<i64>) -> ()
  }) {dimensions = array<i64: 0>} : (tensor<1xi64>, tensor<i64>) -> (tensor<i64>)
  %v19 = "stablehlo.convert"(%in1) : (tensor<1xi64>) -> (tensor<1xi32>)
  %v20 = "stablehlo.reshape"(%v19) : (tensor<1xi32>) -> (tensor<1x1xi32>)
  %v21 = "stablehlo.transpose"(%in2) {permutation = array<i64: 1, 0>} : (tensor<2x1xf32>) -> (tensor<1x2xf32>)
  %v22 = "stablehlo.scatter"(%in0, %v20, %v21) ({
  ^bb0(%v23: tensor<f32>, %v24: tensor<f32>):
  "stablehlo.return"(%v24) : (tensor<f32>) -> ()
  }) {scatter_dimension_numbers = #stablehlo.scatter<update_window_dims = [1], inserted_window_dims = [1], input_batching_dims = [], scatter_indices_batching_dims = [], scatter_dims_to_operand_dims = [1], index_vector_dim = 1>} : (tensor<2x5xf32>, tensor<1x1xi32>, tensor<1x2xf32>) -> (tensor<2x5xf32>)
  %v25 = "stablehlo.reshape"(%v15) : (tensor<i64>) -> (tensor<1xi64>)
  return %v22, %v25 : tensor<2x5xf32>, tensor<1xi64>
}
